"""The kernels of `route`, `grouped_gemm` and `moe` compile for each GPU, and load their operands in vectors."""

import re

import pytest
import torch
from offline import (
    SM_80,
    SM_90,
    assert_fast_loops,
    compile_call,
    compile_launch,
    count,
    each_gpu,
    instructions,
    launches_of,
    main_loops,
)
from support.machine import thorough_case
from support.moe_tilings import CASES, experts_of, force, is_of

import octile
from octile import Gated, Quant, Quantized, Quantized4, Sequences
from octile.kernels.sm90.renames import RELEASE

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


def moe(tokens, kind, hidden=2880, width=704, backend="portable", **options):
    weights = weight(kind, 2 * width, hidden), weight(kind, hidden, width)
    choices = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8, dtype=torch.float32)
    return lambda: octile.moe(empty(tokens, hidden), *weights, *choices, backend=backend, **options)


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
    options = {"bias": empty(128, 704), "quant": Quant(INT8), "backend": "portable"}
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


def gemms_of(call):
    return [launch for launch in launches_of(call, SM_90) if "gemm_hopper" in launch.kernel.name]


def assert_fast_on_hopper(launch, reloads=0):
    binary, config = compile_launch(launch, SM_90), launch.kernel.config
    assert (binary.shared_bytes + 1024) * config.ctas_per_sm <= SM_90.shared_bytes + 1024
    assert_fast_loops(binary, reloads)
    (producer,) = main_loops(binary, "UTMALDG")
    assert count(producer, r"\b(STL|LDL|LDG)\b") == 0
    assert (count(producer, r"LDGSTS.*\.128") > 0) == config.gathers
    return binary


@pytest.mark.parametrize(("name", "tiling"), CASES)
def test_hopper_tiling(monkeypatch, name, tiling):
    force(monkeypatch, tiling)
    arguments = experts_of(name, tokens=5, count=1)
    forced = [each for each in gemms_of(lambda: octile.moe(**arguments)) if is_of(each.kernel.config, tiling)]
    # With 104 registers, Triton 3.9 reloads four values in one consumer's step of 450 instructions.
    is_tight = RELEASE >= (3, 9) and (name, tiling.block_n, tiling.ctas_per_sm) == ("mxfp4", 32, 2)
    assert_fast_on_hopper(forced[0], reloads=4 * is_tight)


@pytest.mark.parametrize("tokens", [1, thorough_case(16), thorough_case(8192)])
def test_hopper_reads_no_tile_before_the_previous_kernel_ends(tokens):
    _, down = gemms_of(moe(tokens, (E4M3, (128, 128)), backend=None, inputs=Quant(E4M3, group=128)))
    code = " ".join(instructions(assert_fast_on_hopper(down)).values())
    roles = [role for role in re.split("USETMAXREG", code) if "LDG" in role]
    assert len(roles) == 3
    assert all(role.index("ACQBULK") < role.index("LDG") for role in roles)


@pytest.mark.thorough
def test_hopper_finds_gathered_scales_once_for_each_tile():
    gate_up, down = gemms_of(moe(8192, (E4M3, (128, 128)), 2048, 768, None, inputs=Quant(E4M3, group=128)))
    assert gate_up.kernel.config[:3] == down.kernel.config[:3] == (128, 256, 128)
    # A thread has two rows, and two pieces that each have a scale for their gates and one for their ups.
    assert [count(loop, r"\bLDG\b") for loop in main_loops(compile_launch(gate_up, SM_90))] == [6, 6]


@pytest.mark.parametrize("quant", [Quant(INT8), *map(thorough_case, [Quant(E4M3, group=24), Quant(INT8, group=32)])])
def test_hopper_grouped_gemm(quant):
    groups, b = Sequences(empty(129, dtype=torch.int64)), weight("mxfp4", 704, 2880)
    (launch,) = gemms_of(lambda: octile.grouped_gemm(empty(900, 2880), b, groups, activation=Gated(), quant=quant))
    assert_fast_on_hopper(launch)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(BF16, {}), ((E4M3, (128, 128)), {"inputs": Quant(E4M3, group=128)}), ("mxfp4", GPT_OSS)],
    ids=["bf16", "blocks", "mxfp4"],
)
def test_hopper_has_few_kernels_for_any_number_of_tokens(kind, options):
    counts = sorted({round(2 ** (step / 2)) for step in range(29)})
    launches = [each for tokens in counts for each in gemms_of(moe(tokens, kind, backend=None, **options))]
    assert len(launches) >= 2 * len(counts)
    assert len({launch.kernel for launch in launches}) <= 14


def test_a_rows_tiles_share_a_wave_or_the_call_is_portable():
    def launch_for(width):
        return launches_of(moe(500, (INT8, None), 256, width, None, inputs=Quant(INT8)), SM_90)[3]

    for width in (704, 14336):
        kernel, programs, (*_, work), *_ = launch_for(width)
        assert (kernel.cooperative, kernel.config.swizzle, programs % work.schedule.across) == (True, 1, 0)
        assert 0 < programs <= SM_90.sms
    assert "portable" in launch_for(128 * SM_90.sms + 128).kernel.name


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (2, 4), (128, 4), (129, 5), (8192, 5), (8193, 10)])
def test_number_of_launches(tokens, launches):
    assert len(launches_of(moe(tokens, BF16), SM_80)) == launches
