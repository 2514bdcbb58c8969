"""The way round scales that change along K more often than a kernel can apply them."""

from octile.operands.quantized import Quantized
from octile.ops.gemm_arguments import GemmArguments, Operand, varies

_K_BLOCK_UNIT = 32  # the depth of one 8-bit tensor-core instruction, within which a scale cannot change


def reason_to_widen(args: GemmArguments) -> str | None:
    if args.interleaved:
        return None
    for name, (_, scale, block), k_axis in (("a", args.a, -1), ("b", args.b, -2)):
        if block is not None and varies(scale, k_axis) and block[k_axis] % _K_BLOCK_UNIT:
            return f"widened to fp32, since {name}'s blocks of {block[k_axis]} are no multiple of {_K_BLOCK_UNIT}"
    return None


def widened(args: GemmArguments) -> GemmArguments:
    """The same product of fp32 copies. A 16-bit type would round each value again, and so change the result."""
    return args._replace(a=_in_fp32(args.a), b=_in_fp32(args.b))


def _in_fp32(operand: Operand) -> Operand:
    data, scale, block = operand
    if scale is None:
        return Operand(data.float(), None, None)
    return Operand(Quantized(data, scale, None if block is None else (block[0], block[1])).dequantize(), None, None)
