"""Spares Triton's interpreter the work that it repeats or throws away. What it computes is unchanged.

This reaches into Triton, so a release that moves these names fails here, at once.
"""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def speed_up_interpreter():
    _patch_the_language_once_a_launch()
    _skip_overflow_checks()
    _build_each_type_once()
    _promote_each_pair_of_types_once()


def _patch_the_language_once_a_launch():
    """Each call of a jit function searches `triton.language` for built-ins, though the launch has just done so."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def modules_used_by(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_once(function):
        if (modules := modules_used_by(function)) in patched:
            return None
        patched.add(modules)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_overflow_checks():
    """They repeat each 32-bit sum and product in 64 bits, for an assertion that the interpreter never evaluates."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _build_each_type_once():
    """Every operation builds and validates several types and shapes, which takes longer than its arithmetic."""
    init_type, init_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    type_fields, tensor_fields, numpy_dtypes = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *shape
        if key not in type_fields:
            init_type(self, element_ty, shape)
            type_fields[key] = vars(self)
        self.__dict__ = type_fields[key]

    def tensor(self, handle, type):
        if type.name not in tensor_fields:
            init_tensor(self, None, type)
            tensor_fields[type.name] = vars(self)
        self.__dict__ = {**tensor_fields[type.name], "handle": handle}

    def cached_numpy_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = numpy_dtype(type)
        return numpy_dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, cached_numpy_dtype


def _promote_each_pair_of_types_once():
    """Triton checks and promotes a binary operation's operands the first time. NumPy can do the broadcasting."""
    semantic = interpreter.interpreter_semantic
    promote, promoted = semantic.binary_op_type_checking_impl, {}

    def kind(operand):
        if not isinstance(operand, tl.tensor):
            return repr(operand)
        return operand.type.name, operand.handle.dtype.name, operand.handle.data.dtype  # these need not agree

    def converter(result):
        """Makes an operand of the same kind into something like `result`."""
        type, dtype, number = result.type, result.handle.dtype, result.handle.data.flat[:1]

        def convert(operand):
            data = operand.handle.data.astype(number.dtype, copy=False) if isinstance(operand, tl.tensor) else number
            return tl.tensor(interpreter.TensorHandle(data, dtype), type)

        return convert

    def promote_once(lhs, rhs, *flags, **named_flags):
        key = kind(lhs), kind(rhs), *flags, *named_flags.items()
        if converters := promoted.get(key):
            return converters[0](lhs), converters[1](rhs)
        results = promote(lhs, rhs, *flags, **named_flags)
        dtypes = [x.dtype for x in (lhs, rhs, *results) if isinstance(x, tl.tensor)]
        if not any(dtype.is_bf16() or dtype.is_fp8() for dtype in dtypes):  # NumPy holds those as integers
            promoted[key] = tuple(map(converter, results))
        return results

    semantic.binary_op_type_checking_impl = promote_once
