"""A pass for vLLM's compiler that merges the quantizing of a layer's input into the kernel that computes that input.

| The input comes from | It is quantized by |
|---|---|
| RMSNorm, with or without a residual | Octile's `rms_norm` |
| SwiGLU over an interleaved layer | The epilogue of that layer's GEMM, or the kernel that applies SwiGLU |
| Anything else that Inductor generates, such as GeGLU | The same generated kernel |
| An opaque operator, such as attention | Octile's `quantize`, as without this pass |

Every rewrite replaces pure functions with an equal one, so the graph is right whether or not any of them applies.
"""

import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only, fx_to_pattern
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationConfig, CompilationMode
from vllm.platforms import current_platform

from octile._version import VERSION
from octile.compat.vllm import linear_ops
from octile.ops.core import reference

_NORMS = ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm")
_GENERATED = ("aten", "prims", "vllm_ir")  # the namespaces of the operators that Inductor writes kernels for


class FuseQuantization(InductorPass):
    """vLLM has room for one pass besides its own, so this runs the user's first."""

    def __init__(self, users_pass: InductorPass | None) -> None:
        self._users_pass = users_pass

    def __call__(self, graph: Graph) -> None:
        if self._users_pass is not None:
            self._users_pass(graph)
        with V.fake_mode:
            for node in graph.find_nodes(op="call_function", target=linear_ops.QUANTIZE):
                if (results := _with_swiglu(node) or _with_norm(node) or _with_generated(node)) is not None:
                    _replace_results(node, results)

    def uuid(self) -> str:
        """Return this pass's part in the key of vLLM's compile cache."""
        sources = map(inspect.getsource, (sys.modules[__name__], linear_ops, reference))
        key: str = self.hash_source(VERSION, *sources, "" if self._users_pass is None else self._users_pass.uuid())
        return key


def runs_passes(config: CompilationConfig) -> bool:
    """Whether vLLM will compile the model in the way that runs `FuseQuantization`."""
    return bool(config.mode == CompilationMode.VLLM_COMPILE and config.backend == "inductor")


def add_pass(config: CompilationConfig) -> None:
    """Give vLLM's compiler `FuseQuantization`, once. vLLM reads its passes after it has built the model's layers."""
    passes, key = config.inductor_compile_config, current_platform.pass_key
    if runs_passes(config) and not isinstance(passes.get(key), FuseQuantization):
        passes[key] = FuseQuantization(passes.get(key))


# --- The rewrites. Each takes a QUANTIZE node, and returns the nodes of its new codes and scales if it applies.


def _with_swiglu(node: Node) -> Sequence[Node] | None:
    x, dtype, static_scale, group = _arguments(node)
    if x.target is not torch.ops.aten.mul.Tensor or len(x.users) > 1 or group is not None:
        return None
    # Tracing gives the pattern in the terms that this release of PyTorch decomposes SiLU into.
    tokens, width = _value(x).shape
    match = fx_to_pattern(fwd_only(_swiglu, [_value(x).new_empty(tokens, 2 * width)]), argnames=["y"]).match(x)
    if not match or (product := match.kwargs["y"]).target is not linear_ops.GEMM:
        return None
    codes, scale, weight, weight_scale, out_dtype, bias, _ = _arguments(product)
    # A layer warms up the epilogue for a next layer that is quantized as it is itself.
    is_warmed_up = _value(codes).dtype == dtype and (_value(scale).ndim == 0) == (static_scale is not None)
    if not linear_ops.is_interleaved(_value(weight)) or bias is not None or not is_warmed_up:
        return None
    return _insert(node, linear_ops.GEMM_SWIGLU_QUANTIZE, codes, scale, weight, weight_scale, out_dtype, static_scale)


def _swiglu(y: Tensor) -> Tensor:
    width = y.shape[-1] // 2
    return torch.nn.functional.silu(y[..., :width]) * y[..., width:]


def _with_norm(node: Node) -> Sequence[Node] | None:
    x, *quant = _arguments(node)
    norm = _producer(x)
    if _name(norm) not in _NORMS or len(x.users) > 1 or (x is not norm and x.args[1] != 0):
        return None
    given = _named_arguments(norm)
    rows, residual, weight = given["x"], given.get("x_residual"), given["weight"]
    if weight is None or given["variance_size"] is not None:
        return None
    if _is_generated(rows) or _is_generated(weight):  # Inductor needs one kernel for all of that, and we would need two
        return None
    if residual is not None and _value(residual).dtype != _value(rows).dtype:  # the two norms round the sum differently
        return None
    *results, total = _insert(norm, linear_ops.NORM_QUANTIZE, rows, residual, weight, given["epsilon"], *quant)
    if residual is not None:
        _replace_results(norm, [x, total])
    return results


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


def _name(node: Node) -> str:
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""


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
    is_view = producer.target.is_view or producer.target is torch.ops.aten.reshape.default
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
