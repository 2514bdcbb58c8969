"""The kernels of `route`, `grouped_gemm` and `moe` compile for each GPU, and load their operands in vectors."""

import pytest
import torch
from offline import SM_80, SM_90, compile_call, compile_launch, count, each_gpu, launches_of, main_loops
from support.machine import thorough_case
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import octile
from octile import Gated, Quant, Quantized, Quantized4, Sequences
from octile.kernels.gemm.problem import Sizes
from octile.kernels.gemm.scheduler import count_work_tiles
from octile.kernels.moe.assignments import Assignments
from octile.kernels.moe.scheduler import locate_assignment, locate_in_groups, schedule_groups
from octile.runtime.arguments import Int64
from octile.runtime.kernel import Kernel, Launch

BF16, INT8, E4M3 = torch.bfloat16, torch.int8, torch.float8_e4m3fn


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(kind, n, k):
    if kind == "mxfp4":
        codes, scale = (empty(128, n, k // each, dtype=torch.uint8) for each in (2, 32))
        return Quantized4(codes, scale, format=kind).T
    if kind == BF16:
        return empty(128, n, k).mT
    dtype, block = kind
    grid = (n, 1) if block is None else (-(-n // 128), -(-k // 128))
    return Quantized(empty(128, n, k, dtype=dtype), empty(128, *grid, dtype=torch.float32), block).T


def moe(tokens, kind, hidden=2880, width=704, **options):
    weights = weight(kind, 2 * width, hidden), weight(kind, hidden, width)
    choices = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8, dtype=torch.float32)
    return lambda: octile.moe(empty(tokens, hidden), *weights, *choices, **options)


def assert_fast_gemms(call, gpu):
    for launch in {launch.kernel: launch for launch in launches_of(call, gpu)}.values():
        binary = compile_launch(launch, gpu)
        if gpu.platform == "cuda" and binary.entry == "grouped_gemm_kernel":
            (loop,) = main_loops(binary, "MMA")
            assert count(loop, r"LDGSTS.*\.128") > 0, "the operands are not pipelined in vectors"
            assert count(loop, r"LDG\.E\.[US]16") == 0
            assert count(loop, r"\bSTL") == 0, "the main loop spills"


@each_gpu
def test_route(gpu):
    options = {"scoring": "sqrt_softplus", "bias": empty(160), "groups": (8, 3)}
    assert len(compile_call(lambda: octile.route(empty(64, 160), 6, **options), gpu)) == 1


@each_gpu
def test_grouped_gemm(gpu):
    groups = Sequences(empty(129, dtype=torch.int64), empty(128, dtype=torch.int32))
    options = {"bias": empty(128, 704), "quant": Quant(INT8)}
    assert_fast_gemms(lambda: octile.grouped_gemm(empty(900, 2880), weight(BF16, 704, 2880), groups, **options), gpu)


GPT_OSS = {"activation": Gated(interleaved=True, limit=7.0, alpha=1.702, shift=1.0), "down_bias": empty(128, 2880)}
LAYERS = {
    "bf16": moe(16, BF16, expert_map=empty(512, dtype=torch.int64)),
    "bf16 one token": moe(1, BF16, quant=Quant(INT8, group=128)),
    "int8 rows": moe(
        300, (INT8, None), inputs=Quant(INT8), quant=Quant(INT8), expert_map=empty(512, dtype=torch.int32)
    ),
    "bf16 prefill": moe(20000, BF16),
    "int8 blocks": moe(4096, (INT8, (128, 128)), inputs=Quant(INT8, group=128)),
    "mxfp4": moe(16, "mxfp4", width=2880, **GPT_OSS),
}


@each_gpu
@pytest.mark.parametrize("name", ["bf16", *map(thorough_case, list(LAYERS)[1:])])
def test_moe(gpu, name):
    assert_fast_gemms(LAYERS[name], gpu)


@pytest.mark.parametrize("tokens", [1, thorough_case(4096)])
def test_moe_in_block_fp8(tokens):
    assert_fast_gemms(moe(tokens, (E4M3, (128, 128)), inputs=Quant(E4M3, group=128)), SM_90)


@gluon.jit
def locate_from_gluon(found, tiles, assignments, params, config):
    for work in range(gl.program_id(0), count_work_tiles(params), gl.num_programs(0)):
        tile, row_end = locate_in_groups(params, tiles, work, 128, 8, config[0])
        own, own_end = locate_assignment(params, assignments, work, 128, config[0])
        gl.store(found + work, tile.batch + tile.column + row_end + own.batch + own_end)


@pytest.mark.parametrize("swapped", [False, True])
def test_hopper_kernels_can_call_the_scheduler(swapped):
    found = empty(64, dtype=torch.int32)
    params, tiles = schedule_groups(Sizes(8, 100, 256, 256), (48, 128, 64), found, swapped)
    assignments = Assignments(found, Int64(4), Int64(1), None, 8, 8, 4, 0, 4)
    kernel = Kernel("locate", locate_from_gluon, (swapped,), warps=1)
    assert compile_launch(Launch(kernel, 1, (found, tiles, assignments, params)), SM_90).entry == "locate_from_gluon"


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (2, 4), (256, 4), (257, 5), (8192, 5), (8193, 10)])
def test_number_of_launches(tokens, launches):
    assert len(launches_of(moe(tokens, BF16), SM_80)) == launches
