"""A pass for vLLM's compiler that merges the quantizing of a layer's input into the kernel that computes that input.

| The input comes from | It is quantized by |
|---|---|
| RMSNorm, with or without a residual | Octile's `rms_norm` |
| SwiGLU over an interleaved layer | The epilogue of that layer's GEMM, or the kernel that applies SwiGLU |
| Anything else that Inductor generates, such as GeGLU | The same generated kernel |
| An opaque operator, such as attention | Octile's `quantize`, as without this pass |

A layer with 16-bit inputs has nothing to quantize. There the pass moves SwiGLU into the GEMM's epilogue.

Every rewrite replaces pure functions with an equal one, so the graph is right whether or not any of them applies.
"""

import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationConfig, CompilationMode
from vllm.platforms import current_platform

from octile._version import VERSION
from octile.compat.vllm import linear_ops, weight_only_ops
from octile.ops.core import reference, torch_private

fwd_only, fx_to_pattern, V, OpOverload = (
    torch_private.require(name, "Octile's pass for vLLM's compiler")
    for name in ("fwd_only", "fx_to_pattern", "virtualized", "overload")
)
_NORMS = ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm")
_GENERATED = ("aten", "prims", "vllm_ir")  # the namespaces of the operators that Inductor writes kernels for
_RESHAPE, _SLICE, _MULTIPLY = torch.ops.aten.reshape.default, torch.ops.aten.slice.Tensor, torch.ops.aten.mul.Tensor


class FuseQuantization(InductorPass):
    """vLLM has room for one pass besides its own, so this runs the user's first."""

    def __init__(self, users_pass: InductorPass | None) -> None:
        self._users_pass = users_pass

    def __call__(self, graph: Graph) -> None:
        if self._users_pass is not None:
            self._users_pass(graph)
        with V.fake_mode:
            for node in graph.find_nodes(op="call_function", target=_MULTIPLY):
                _gate_in_epilogue(node)
            for node in graph.find_nodes(op="call_function", target=linear_ops.QUANTIZE):
                if (results := _with_swiglu(node) or _with_norm(node) or _with_generated(node)) is not None:
                    _replace_results(node, results)

    def uuid(self) -> str:
        """Return this pass's part in the key of vLLM's compile cache."""
        sources = map(inspect.getsource, (sys.modules[__name__], linear_ops, weight_only_ops, reference))
        key: str = self.hash_source(VERSION, *sources, "" if self._users_pass is None else self._users_pass.uuid())
        return key


def runs_passes(config: CompilationConfig) -> bool:
    """Whether vLLM will compile the model in the way that runs `FuseQuantization`."""
    return bool(config.mode == CompilationMode.VLLM_COMPILE and config.backend == "inductor")


def add_pass(config: CompilationConfig) -> None:
    """Give vLLM's compiler `FuseQuantization`, once."""
    passes, key = config.inductor_compile_config, current_platform.pass_key
    if runs_passes(config) and not isinstance(passes.get(key), FuseQuantization):
        passes[key] = FuseQuantization(passes.get(key))
        _reach_earlier_compilers()


@cache
def _reach_earlier_compilers() -> None:
    """Make vLLM's compiler look for the pass when it first runs.

    It copies its passes when it is made. For a model from transformers, that is before any layer has called `add_pass`.
    """
    configure = VllmBackend.configure_post_pass

    def configure_post_pass(compiler: VllmBackend) -> None:
        added = compiler.compilation_config.inductor_compile_config.get(compiler.pass_key)
        if isinstance(added, FuseQuantization):
            compiler.inductor_config[compiler.pass_key] = added
        configure(compiler)

    VllmBackend.configure_post_pass = configure_post_pass


# --- SwiGLU.


def _swiglu(y: Tensor) -> Tensor:
    width = y.shape[-1] // 2
    return torch.nn.functional.silu(y[..., :width]) * y[..., width:]


def _under_swiglu(gated: Node, layer: Any) -> Node | None:
    """If `gated` is SwiGLU over the output of the operator `layer`, return that operator's node."""
    up = gated.args[1] if gated.target is _MULTIPLY else None
    if not isinstance(up, Node) or up.target is not _SLICE or (product := _unshaped(up.args[0])).target is not layer:
        return None
    # Tracing gives the pattern in the terms that this release of PyTorch decomposes SiLU into.
    *tokens, width = _value(gated).shape
    pattern = fx_to_pattern(fwd_only(_swiglu, [_value(gated).new_empty(*tokens, 2 * width)]), argnames=["y"])
    return product if pattern.match(gated) else None


def _gate_in_epilogue(gated: Node) -> None:
    if (product := _under_swiglu(gated, weight_only_ops.WEIGHT_ONLY)) is None:
        return
    x, bias, may_gate, *fields = _arguments(product)

    def in_one_kernel(*operands: Any) -> list[Tensor]:
        return [weight_only_ops.WEIGHT_ONLY_SWIGLU(*operands).view(_value(gated).shape)]

    if may_gate:
        gated.replace_all_uses_with(_insert(gated, in_one_kernel, x, bias, *fields)[0])


# --- The rewrites of quantizing. Each takes a QUANTIZE node, and returns its new codes and scales if it applies.


def _with_swiglu(node: Node) -> Sequence[Node] | None:
    x, dtype, static_scale, group = _arguments(node)
    if _has_other_readers(x) or group is not None or (product := _under_swiglu(_unshaped(x), linear_ops.GEMM)) is None:
        return None
    codes, scale, weight, weight_scale, out_dtype, bias, _ = _arguments(product)
    # A layer warms up the epilogue for a next layer that is quantized as it is itself.
    is_warmed_up = _value(codes).dtype == dtype and (_value(scale).ndim == 0) == (static_scale is not None)
    if not linear_ops.is_interleaved(_value(weight)) or bias is not None or not is_warmed_up:
        return None
    return _insert(node, linear_ops.GEMM_SWIGLU_QUANTIZE, codes, scale, weight, weight_scale, out_dtype, static_scale)


def _with_norm(node: Node) -> Sequence[Node] | None:
    x, *quant = _arguments(node)
    norm = _producer(normed := _unshaped(x))
    if _name(norm) not in _NORMS or _has_other_readers(x) or (normed is not norm and normed.args[1] != 0):
        return None
    given = _named_arguments(norm)
    rows, residual, weight = given["x"], given.get("x_residual"), given["weight"]
    addition = rows if residual is None and _is_residual_addition(rows) else None
    if addition is not None:
        rows, residual = sorted(addition.args, key=_is_generated)
    if weight is None or given["variance_size"] is not None:
        return None
    if _is_generated(rows) or _is_generated(weight):  # Inductor needs one kernel for all of that, and we would need two
        return None
    if residual is not None and _value(residual).dtype != _value(rows).dtype:  # the two norms round the sum differently
        return None
    *results, total = _insert(addition or norm, _norm_quantize_rows, rows, residual, weight, given["epsilon"], *quant)
    if addition is not None:
        addition.replace_all_uses_with(total)
    elif residual is not None:
        _replace_results(norm, [normed, total])
    return results


def _is_residual_addition(node: Node) -> bool:
    """Whether this adds two tensors of one shape. A model from transformers does so apart from its norm."""
    terms = [term for term in node.args if isinstance(term, Node)]
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or len(terms) != 2:
        return False
    first, second = map(_value, terms)
    is_alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape
    # A generated term that has other readers is a residual, which the kernel of its own norm writes to memory.
    return is_alike and all(len(term.users) > 1 for term in terms if _is_generated(term))


def _norm_quantize_rows(x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    """NORM_QUANTIZE over any leading axes. The sum keeps them."""
    rows, residual_rows = x.flatten(0, -2), None if residual is None else residual.flatten(0, -2)
    codes, scales, total = linear_ops.NORM_QUANTIZE(rows, residual_rows, *others)
    return codes, scales, total if residual is None else total.view_as(x)


def _with_generated(node: Node) -> Sequence[Node] | None:
    x, dtype, static_scale, group = _arguments(node)
    if not _is_generated(x) or _value(x).shape[1] % (group or 1):
        return None
    return _insert(node, _quantize_in_pytorch, x, dtype, static_scale, group)


def _quantize_in_pytorch(
    x: Tensor, dtype: torch.dtype, static_scale: Tensor | None, group: int | None
) -> tuple[Tensor, Tensor]:
    if static_scale is not None:
        return reference.encode(x.float() / static_scale, dtype), static_scale.new_empty(0)
    groups = x.float().unflatten(1, (-1, group or x.shape[1]))
    scales = reference.row_scales(groups, dtype, torch.float32)
    return reference.encode(groups / scales, dtype).flatten(1), scales.squeeze(2)


# --- Reading and editing the graph.


def _value(node: Node) -> Any:
    """Return the fake tensor that describes a node's result."""
    return node.meta["val"]


def _producer(node: Any) -> Any:
    return node.args[0] if node.target is operator.getitem else node


def _unshaped(node: Any) -> Any:
    """Return the node that computes these rows, whatever their leading axes. transformers has `[1, tokens, width]`."""
    while node.target is _RESHAPE and _value(node.args[0]).ndim > 1 and _width(node.args[0]) == _width(node):
        node = node.args[0]
    return node


def _width(node: Node) -> Any:
    return _value(node).shape[-1]


def _has_other_readers(node: Node) -> bool:
    return len(node.users) > 1 or len(_unshaped(node).users) > 1


def _name(node: Node) -> str:
    return node.target.name() if isinstance(node.target, OpOverload) else ""


def _named_arguments(node: Any) -> dict[str, Any]:
    """Return all of an operator's arguments, in order. A graph leaves out those that have their default values."""
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _arguments(node: Node) -> list[Any]:
    return list(_named_arguments(node).values())


def _is_generated(node: Node) -> bool:
    """Whether a kernel of Inductor's would compute this tensor. If not, it is in memory already."""
    producer = _producer(node)
    if _name(producer).partition("::")[0] not in _GENERATED:
        return False
    is_view = producer.target.is_view or producer.target is _RESHAPE
    return _is_generated(producer.args[0]) if is_view else True


def _insert(before: Node, function: Callable[..., Sequence[Tensor]], *arguments: Any) -> Sequence[Node]:
    """Trace `function(*arguments)` into the graph, and return its results' nodes. An argument may be a node."""
    inputs = list(dict.fromkeys(argument for argument in arguments if isinstance(argument, Node)))

    def on_tensors(*tensors: Tensor) -> Sequence[Tensor]:
        return function(*torch.fx.map_arg(arguments, dict(zip(inputs, tensors, strict=True)).__getitem__))

    traced = fwd_only(on_tensors, list(map(_value, inputs))).graph
    placeholders = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with before.graph.inserting_before(before):
        results: Any = before.graph.graph_copy(traced, placeholders)
    return list(results)


def _replace_results(node: Any, results: Sequence[Node]) -> None:
    """Send the readers of a node's results to other nodes. vLLM removes the dead nodes after this pass."""
    for item in list(node.users):
        if item is not (result := results[item.args[1]]):
            item.replace_all_uses_with(result)
