"""The launches that make up each operation on a kernel back end. The last one is the operation's main kernel."""

from octile.kernels.portable import attention_plan, merge, padding
from octile.operands.calls import AttentionCall, MergeCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch


def for_attention(call: AttentionCall, backend: str, gpu: Gpu, fill_padding: bool) -> list[Launch]:
    if backend == "hopper":
        from octile.kernels.hopper.attention.plan import prepare  # only now: the interpreter cannot import Gluon code
    else:
        prepare = attention_plan.prepare
    return [padding.prepare(call), prepare(call, gpu)] if fill_padding else [prepare(call, gpu)]


def for_merge(call: MergeCall) -> list[Launch]:
    return merge.prepare(call)
