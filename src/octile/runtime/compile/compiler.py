"""From a kernel and the kinds of its arguments to a binary, for any GPU and without one."""

import hashlib
import threading
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction

from octile.runtime.arguments import Aligned, Box, Const, Counters, Float64, Int64, constants, flatten, rebuild
from octile.runtime.compile.binary import Binary, Descriptor
from octile.runtime.compile.lowering import Passes
from octile.runtime.compile.sources import KERNELS, sources
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel

ELEMENTS = {
    torch.float16: gl.float16,
    torch.bfloat16: gl.bfloat16,
    torch.float32: gl.float32,
    torch.float64: gl.float64,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.float8_e5m2: gl.float8e5,
    torch.float8_e4m3fnuz: gl.float8e4b8,
    torch.float8_e5m2fnuz: gl.float8e5b16,
    torch.bool: gl.int1,
    torch.uint8: gl.uint8,
    torch.int8: gl.int8,
    torch.int16: gl.int16,
    torch.int32: gl.int32,
    torch.int64: gl.int64,
}
# Triton's name for each, and its code in `Binary.formats`.
_SCALARS = {
    int: ("i32", "i"),
    Int64: ("i64", "q"),
    float: ("fp32", "f"),
    Float64: ("fp64", "d"),
    Counters: ("*i32", "C"),
}
_compiling = threading.Lock()  # Triton's front end keeps global state


class Source:
    """One kernel with an explicit signature: everything that decides its binary."""

    def __init__(self, kernel: Kernel, kinds: tuple[Any, ...], gpu: Gpu) -> None:
        self.target = GPUTarget(gpu.platform, gpu.arch, gpu.warp_size)
        self.options: dict[str, Any] = {
            "num_warps": kernel.warps,
            "num_stages": kernel.stages,
            "enable_fp_fusion": True,
        }
        if kernel.registers is not None:
            self.options["maxnreg"] = kernel.registers
        self._source_hashes = sources().hashes_of(kernel, kinds)
        self._launch = {"pdl": kernel.pdl, "cooperative": kernel.cooperative}
        self._constants: dict[tuple[int, ...], Any] = {}
        self._hints: dict[tuple[int, ...], Any] = {}
        self._formats = ""
        arguments = *kinds[1:], flatten(constants(kernel.config), [])
        types = [self._type_of(kind, (position,)) for position, kind in enumerate(arguments)]
        signature = dict(zip(kernel.function.arg_names, types, strict=True))
        kind = GluonASTSource if kernel.function.is_gluon() else ASTSource
        self.ast = kind(kernel.function, signature, self._constants, self._hints)

    def _type_of(self, kind: Any, path: tuple[int, ...]) -> Any:
        if kind is None or isinstance(kind, Const):
            self._constants[path] = kind and kind.value
            return "constexpr"
        if isinstance(kind, tuple) and kind[0] is Aligned:
            self._hints[path] = [["tt.divisibility", kind[1]]]
            return self._type_of(kind[2], path)
        if isinstance(kind, tuple):
            assert _keeps_constants(kind), f"{kind[0].__name__} must end in a constant, or hold only tuples"
            return rebuild(kind[0], [self._type_of(item, (*path, index)) for index, item in enumerate(kind[1:])])
        if isinstance(kind, Box):
            self._formats += "T"
            element, shape = ELEMENTS[kind.dtype], list(kind.shape)
            return f"tensordesc<{element.mangle()}{shape},{gl.NVMMASharedLayout.get_default_for(shape, element)!r}>"
        name, code = (f"*{ELEMENTS[kind].mangle()}", "Q") if isinstance(kind, torch.dtype) else _SCALARS[kind]
        self._formats += code
        return name

    def key(self) -> str:
        """Triton's own hash of a kernel misses the classes that it uses, and depends on what was hashed before it."""
        with _compiling:
            constants = {path: _identity(value) for path, value in self._constants.items()}
        function = _identity(self.ast.fn), self.ast.signature, constants, self._hints
        parts = triton.__version__, self._source_hashes, function, self.target, self.options, self._launch
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def compile(self, in_child: bool = False) -> Binary:
        """Run Triton's passes. `triton.compile` would trust its own cache, which has no checksums.

        With `in_child`, all but the front end run in another process, so that several threads can compile at once.
        """
        with _compiling:
            passes = Passes(self.target, self.options, self.ast.language)
            backend, options, arch = passes.backend, passes.options, self.target.arch
            helpers = backend.get_codegen_implementation(options)
            module = self.ast.make_ir(self.target, options, helpers, backend.get_module_map(), passes.context)
            text, here = (str(module), None) if in_child else ("", passes.lower(module, _sees_other_gpus(arch)))
        code, ptx, metadata = here or passes.lower_in_child(text)
        descriptors = metadata["tensordesc_meta"] or ()
        if ptx is not None:
            _check_parameters(ptx, self._formats, metadata)
        return Binary(
            entry=metadata["name"],
            threads=metadata["num_warps"] * self.target.warp_size,
            shared_bytes=metadata["shared"],
            **self._launch,
            formats=self._formats,
            descriptors=tuple(Descriptor(tuple(each["block_size"]), each["swizzle"]) for each in descriptors),
            code=code,
        )


def _sees_other_gpus(arch: int | str) -> bool:
    """Whether this process has started CUDA on a machine with a GPU of another architecture."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return any(10 * major + minor != arch for major, minor in map(torch.cuda.get_device_capability, devices))


def _check_parameters(ptx: str, formats: str, metadata: dict[str, Any]) -> None:
    """A binary may be launched under any release, so all must lay out its parameters as the launcher does.

    Each descriptor is followed by its shape and its strides, and the last argument by two unused scratch pointers.
    """
    declared = ptx.partition(".entry")[2].partition(")")[0].count(".param ")
    expected = len(formats) + sum(2 * len(each["block_size"]) for each in metadata.get("tensordesc_meta") or ()) + 2
    scratch = metadata["global_scratch_size"] or metadata["profile_scratch_size"]
    if declared != expected or scratch:
        raise RuntimeError(
            f"Triton {triton.__version__} gave {metadata['name']} {declared} parameters and {scratch} scratch bytes, "
            f"but Octile launches it with {expected} and none"
        )


def _identity(value: Any) -> Any:
    """Our own functions are covered by their modules' hashes, and a user's by Triton's hash."""
    if not isinstance(value, JITFunction):
        return value
    return (value.__module__, value.__name__) if value.__module__.startswith(f"{KERNELS}.") else value.cache_key


def _is_nested(kind: Any) -> bool:
    return isinstance(kind, tuple) and kind[0] is not Aligned


def _holds_const(kind: Any) -> bool:
    return any(map(_holds_const, kind[1:])) if _is_nested(kind) else isinstance(kind, Const)


def _keeps_constants(kind: tuple[Any, ...]) -> bool:
    """Triton 3.6 notes a tuple's type as it fills the last plain field, and loses nested constants after that."""
    nested = [item for item in kind[1:] if _is_nested(item)]
    if len(nested) == len(kind) - 1 or not any(map(_holds_const, nested)):
        return True
    return kind[-1] is None or isinstance(kind[-1], Const)
