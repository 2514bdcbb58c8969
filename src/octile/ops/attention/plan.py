"""From a call of an attention function to its results, its back end and its launches."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.common.arguments import Quantizing
from octile.operands import checks
from octile.operands.quantized import EIGHT_BIT, FP8, FP8_FNUZ
from octile.ops.attention import reference
from octile.ops.attention.call import Call, Inputs, Options, checked_args
from octile.ops.attention.layouts import INTERLEAVED, as_bhs, as_bhsd, lse_shape, token_rows_as_bhsd, token_rows_shape
from octile.ops.attention.sequences import check_sequence_values
from octile.ops.attention.sparsity import check_list_values
from octile.ops.core.backends import check_format, checks_values, choose_backend
from octile.ops.core.operation import Prepared
from octile.ops.core.quant import Output, output_of
from octile.ops.core.reference import fill_zero_scales
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.tensors import made_by

_OUTPUTS = (*checks.FLOATS, *FP8, *FP8_FNUZ)
_ones: dict[torch.device, torch.Tensor] = {}


def prepare(call: Call) -> Prepared:
    inputs, options = call.inputs(), call.options
    args = checked_args(inputs, options)
    output, lse = _output(inputs, options, args), _lse(inputs, options)
    heads, dim = args.q.shape[1], args.v.shape[3]
    quant, panels = output.quantizing(heads * dim), args.panels and args.panels._replace(out=output.data)
    by_head = quant is None or panels is not None
    out = as_bhsd(output.data, inputs.layout) if by_head else token_rows_as_bhsd(output.data, heads, dim)
    args = args._replace(out=out, lse=None if lse is None else as_bhs(lse), quant=quant, panels=panels)
    new_lse = lse if options.lse_out is None else None
    return Prepared((*output.new, new_lse), partial(_run, inputs, options, args, output, new_lse))


def _output(inputs: Inputs, options: Options, args: AttentionArgs) -> Output:
    q, layout, quant = inputs.q.data, inputs.layout, options.quant
    if layout == INTERLEAVED and quant is not None and quant.group is not None:
        raise ValueError(f"quant.group is {quant.group}, but must be None with layout='interleaved'")
    by_head = q.shape if layout == INTERLEAVED else (*q.shape[:-1], args.v.shape[3])
    rows = token_rows_shape(by_head, layout)
    dtypes = dict.fromkeys((torch.bfloat16 if q.dtype in EIGHT_BIT else q.dtype, *_OUTPUTS))
    shape = by_head if quant is None or layout == INTERLEAVED else rows
    return output_of(q, shape, tuple(dtypes), quant, options.out, options.out_dtype, rows)


def _lse(inputs: Inputs, options: Options) -> torch.Tensor | None:
    shape = lse_shape(inputs.q.data, inputs.layout)
    if options.lse_out is None:
        return inputs.q.data.new_empty(shape, dtype=torch.float32) if options.return_lse else None
    checks.check_dtype("lse_out", options.lse_out.dtype, (torch.float32,))
    checks.check_shape("lse_out", options.lse_out, shape)
    return options.lse_out


def _run(inputs: Inputs, options: Options, args: AttentionArgs, output: Output, new_lse: torch.Tensor | None) -> None:
    device = args.q.device
    output.check_format(options.backend)
    for name, dtype in (*((x.name, x.data.dtype) for x in inputs[:3]), ("compute", args.compute)):
        check_format(name, dtype, device, options.backend)
    if args.quant is None and args.out.dtype in EIGHT_BIT:  # a plain fp8 output has a static scale of 1
        one = made_by(_one, (device,), (), torch.float32, device)
        args = args._replace(quant=Quantizing(one, static=True, smooth=None, group=None, truncate=False))
    if args.has_indices and checks_values(device):
        check_sequence_values(args)
    if (args.blocks is not None or args.indices is not None) and checks_values(device):
        check_list_values(args)
    choice = choose_backend(options.backend, device, partial(_why_not, args))
    if args.out.numel() == 0:
        fill_zero_scales(args.quant)
        return

    # Rows of no sequence are left alone in the caller's tensors, and a kernel fills them in all of its outputs or none.
    fill_padding = args.has_padding and options.out is None and options.lse_out is None
    if args.has_padding and not fill_padding:
        if options.out is None:
            output.data.fill_(0)
            fill_zero_scales(args.quant)
        if new_lse is not None:
            new_lse.fill_(-math.inf)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.attention import dispatch

        return dispatch.for_attention(args, choice.backend, gpu, fill_padding)

    choice.run("attention", args.q.dtype, partial(reference.attention, args, fill_padding), launches)


def fp64_obstacle(args: AttentionArgs) -> str | None:
    return "only the reference takes fp64" if torch.float64 in (args.q.dtype, args.v.dtype, args.out.dtype) else None


def _why_not(args: AttentionArgs, backend: str) -> str | None:
    if obstacle := fp64_obstacle(args):
        return obstacle

    from octile.kernels.attention import dispatch  # only now, because it needs Triton

    return dispatch.why_not(args, backend)


def _one(device: torch.device) -> torch.Tensor:
    """A GPU's is kept, because filling it would take as long as a short attention."""
    if device not in _ones:
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return torch.ones((), dtype=torch.float32, device=device)
        # While torch.compile warms up for a CUDA graph, all that this thread allocates belongs to the graph's pool.
        with ThreadPoolExecutor(1) as elsewhere:
            _ones.setdefault(device, elsewhere.submit(torch.tensor, 1.0, dtype=torch.float32, device=device).result())
    return _ones[device]
