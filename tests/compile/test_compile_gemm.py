"""GEMM's kernels compile for each GPU, with the instructions that they promise."""

import random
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
)
from support.four_bit import KINDS
from support.gemm_tilings import CASES as TILING_CASES
from support.gemm_tilings import force
from support.machine import DEVICE, thorough_case

import octile
from octile import Gated, GemmConfig, Quant, Quantized
from octile.kernels.gemm.sm90.tilings import piece_widths

BF16, INT8, E4M3 = torch.bfloat16, torch.int8, torch.float8_e4m3fn


def operand(rows, k, dtype, block):
    data = torch.empty(rows, k, dtype=dtype)
    if dtype.itemsize > 1:
        return data
    return Quantized(data, torch.ones(-(-rows // block[0]), k // block[1]) if block else torch.ones(rows, 1), block)


def gemm(backend, dtype, weights=None, sizes=(4096, 4096, 4096), blocks=(None, None), **options):
    m, n, k = sizes
    a, b = operand(m, k, dtype, blocks[0]), operand(n, k, weights or dtype, blocks[1]).T
    return lambda: octile.gemm(a, b, backend=backend, **options)


PORTABLE = {
    "bf16 swiglu split": {"dtype": BF16, "activation": "swiglu", "split_k": 3, "bias": torch.ones(4096)},
    "bf16 clamped halves": {"dtype": BF16, "activation": Gated("gelu_tanh", limit=7.0), "c": torch.empty(4096)},
    "fp32": {"dtype": torch.float32, "c": torch.empty(4096, 4096), "beta": 0.5},
    "fp64": {"dtype": torch.float64, "alpha": 0.1},
    "int8 groups in and out": {"dtype": INT8, "blocks": [(1, 64)] * 2, "quant": Quant(INT8, group=64)},
    "int8 weights, two passes": {"dtype": torch.float16, "weights": INT8, "quant": Quant(INT8)},
}
HOPPER = {
    "bf16": {"dtype": BF16},
    "bf16 alternating": {"dtype": BF16, "sizes": (8192, 3072, 768)},
    "bf16 split": {"dtype": BF16, "split_k": 2},
    "int8": {"dtype": INT8},
    "int8 groups": {"dtype": INT8, "blocks": [(1, 64)] * 2},
    "int8 fused rows": {"dtype": INT8, "sizes": (8192, 3072, 768), "activation": "gelu", "quant": Quant(INT8)},
    "fp8 exact": {"dtype": E4M3},
    "fp8 fast": {"dtype": E4M3, "precision": "fast", "quant": Quant(E4M3, group=128)},
    "fp8 blocks": {"dtype": E4M3, "blocks": [(1, 128), (128, 128)]},
    "int8 weights": {"dtype": BF16, "weights": INT8},
    "skinny": {"dtype": E4M3, "sizes": (16, 14336, 4096), "activation": "swiglu"},
}
VARIATIONS = {"bf16 alternating", "bf16 split", "int8", "int8 groups", "fp8 exact", "fp8 fast"}


@each_gpu
@pytest.mark.parametrize("name", PORTABLE)
def test_portable(gpu, name):
    assert compile_call(gemm("portable", **PORTABLE[name]), gpu)[0].entry == "gemm_kernel"


@each_gpu
@pytest.mark.parametrize(
    ("kind", "m", "by_columns"),
    [
        ("int4 zeros", 16, False),
        ("nvfp4", 512, True),
        thorough_case("mxfp4", 512, False),
        thorough_case("int4 channels", 64, False),
    ],
)
def test_portable_4bit_weights(gpu, kind, m, by_columns):
    a, weight = torch.empty(m, 2880, dtype=BF16, device=DEVICE), KINDS[kind].weight(512, 2880)
    out = a.new_empty(512, m).T if by_columns else None
    (binary,) = compile_call(lambda: octile.gemm(a, weight.T, out=out, backend="portable"), gpu)
    if gpu.platform == "cuda":
        code = instructions(binary).values()
        assert count(code, r"\bHG?MMA") > 0
        assert count(code, r"\bSTL") == 0


@pytest.mark.parametrize("name", [thorough_case(name) if name in VARIATIONS else name for name in HOPPER])
def test_hopper_main_loop(name):
    (binary,) = compile_call(gemm("hopper", **HOPPER[name]), SM_90)
    assert len(assert_fast_loops(binary)) == (1 if name == "int8 fused rows" else 2)  # one for each consumer


@pytest.mark.parametrize(("recipe", "tiling"), TILING_CASES)
def test_hopper_tiling(monkeypatch, recipe, tiling):
    force(monkeypatch, tiling, SM_90.sms)
    keywords = recipe.keywords(64, 64, 256)
    (launch,) = launches_of(lambda: octile.gemm(**keywords, backend="hopper"), SM_90)
    binary, config = compile_launch(launch, SM_90), launch.kernel.config
    loops, code = assert_fast_loops(binary), instructions(binary).values()
    assert (binary.shared_bytes + 1024) * tiling.ctas_per_sm <= SM_90.shared_bytes + 1024
    widths = {int(found[1]) for text in code if (found := re.search(r"GMMA\.64x(\d+)x", text))}
    assert widths == set(piece_widths(config))
    assert (count(code, "MULTICAST") > 0) == (count(code, r"SYNCS\.ARRIVE\S*\.RED") > 0) == (tiling.cluster > 1)
    if config.part_k:
        assert all(count(loop, r"DEPBAR\.LE gsb0, 0x0") == 0 for loop in loops), "a conversion waits for every wgmma"


BLOCKS = [(1, 128), (128, 128)]
GATED = {
    "bf16 pairs": {"dtype": BF16, "activation": "swiglu"},
    "fp8 blocks in halves": {"dtype": E4M3, "blocks": BLOCKS, "activation": Gated(), "quant": Quant(E4M3, group=128)},
    "skinny halves": {"dtype": BF16, "sizes": (16, 4096, 4096), "activation": Gated(), "quant": Quant(INT8, group=32)},
    "fp8 fast": {"dtype": E4M3, "precision": "fast", "activation": "swiglu", "bias": torch.ones(4096)},
    "int8 fused rows": {"dtype": INT8, "sizes": (8192, 3072, 768), "activation": Gated(), "quant": Quant(INT8)},
    "int8 weights": {"dtype": BF16, "weights": INT8, "activation": Gated(limit=7.0, alpha=1.702, shift=1.0)},
    "c and split": {"dtype": BF16, "activation": Gated(), "c": torch.empty(4096, 4096), "split_k": 2},
}


@pytest.mark.parametrize("name", [*list(GATED)[:3], *map(thorough_case, list(GATED)[3:])])
def test_hopper_gates_without_a_division(name):
    (binary,) = compile_call(gemm("hopper", **GATED[name]), SM_90)
    assert_fast_loops(binary)
    code = instructions(binary).values()
    assert count(code, r"MUFU\.EX2") == count(code, r"MUFU\.RSQ") > 0
    assert count(code, r"\bSTL") <= ("split_k" in GATED[name])  # Triton 3.8 spills one value, outside the loops
    assert [each.box[2:4] for each in binary.descriptors].count((2, 8)) > 0
    if "quant" not in GATED[name]:
        assert count(code, "FSETP") <= 8 * ("c" in GATED[name])  # `exp` and `/` would test every value
        assert count(code, "STSM") > 0


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("m", [16, 512])
def test_tma_reads_runs_of_gates_and_of_their_ups(interleaved, m):
    weight = torch.arange(2 * 48, dtype=torch.half).view(2, 48, 1).repeat(1, 1, 72)
    a, activation = torch.empty(2, m, 64, dtype=torch.half), Gated(interleaved=interleaved)
    (launch,) = launches_of(lambda: octile.gemm(a, weight[..., :64].mT, activation=activation), SM_90)
    operands = launch.arguments[0]
    array = (operands.left if launch.kernel.config.swapped else operands.right[0]).descriptor
    seen = weight.as_strided(array.shape, (*(stride // 2 for stride in array.strides), 1))[..., 0]
    gates, ups = (weight[:, 0::2, 0], weight[:, 1::2, 0]) if interleaved else weight[..., 0].chunk(2, 1)
    assert torch.equal(seen, torch.stack([gates.view(2, 3, 8), ups.view(2, 3, 8)], 2))


@pytest.mark.parametrize("m", [16, thorough_case(512)])
def test_hopper_gates_pairs_that_tma_cannot_gather(m):
    a, b = torch.empty(m, 256, dtype=BF16), torch.empty(256, 512, dtype=BF16)
    (launch,) = launches_of(lambda: octile.gemm(a, b, activation="swiglu", backend="hopper"), SM_90)
    assert launch.kernel.config.gate_run == 1
    assert_fast_loops(compile_launch(launch, SM_90))


@pytest.mark.thorough
def test_scales_and_biases_in_shared_memory_cost_the_largest_tile_no_stage():
    options = {"bias": torch.ones(4096), "activation": "gelu", "config": GemmConfig(tile=(128, 256, 128))}
    (launch,) = launches_of(gemm("hopper", INT8, **options), SM_90)
    assert (launch.kernel.config.columns_in_smem, launch.kernel.config.stages) == (True, 4)
    assert_fast_loops(compile_launch(launch, SM_90))


@pytest.mark.parametrize("gpu", [SM_80, SM_90], ids=lambda gpu: gpu.label)
@pytest.mark.parametrize(("dtype", "instruction"), [(INT8, r"IDP\.4A"), (torch.float16, "FFMA")], ids=str)
def test_simt_uses_no_tensor_cores(gpu, dtype, instruction):
    (binary,) = compile_call(gemm(None, dtype, config=GemmConfig(unit="simt")), gpu)
    code = instructions(binary).values()
    assert count(code, instruction) >= 64
    assert count(code, r"\b[DHIQ]G?MMA") == 0  # not HFMA2.MMA, which only loads a constant


def test_e4m3_is_refused_by_name_before_sm_89():
    with pytest.raises((TypeError, ValueError), match=r"e4m3.*sm_89"):
        launches_of(gemm(None, E4M3), SM_80)


def test_a_gpu_before_sm_80_gets_the_reference():
    with octile.trace() as calls:
        assert launches_of(gemm(None, BF16, sizes=(8, 8, 8)), SM_80._replace(arch=75)) == []
    assert calls[0].backend == "reference"
    assert "sm_75" in calls[0].reason


def test_tiles_that_wait_for_each_other_always_share_a_wave():
    draw = random.Random(0)
    fused = 0
    for _ in range(60):
        sizes = draw.randint(65, 9000), 16 * draw.randint(1, 2500), 128
        launch = launches_of(gemm("hopper", INT8, sizes=sizes, quant=Quant(INT8)), SM_90)[0]
        if "fused" in launch.kernel.name:
            fused += 1
            params = launch.arguments[-1]
            assert launch.kernel.cooperative
            assert launch.programs <= SM_90.sms
            assert (launch.programs % params.n_tiles, params.slices, launch.kernel.config.swizzle) == (0, 1, 1)
    assert fused > 0


@pytest.mark.parametrize(("group", "scales"), [(None, 1), (30, 4)])
def test_first_pass_to_a_column_major_out_has_strides_that_tma_takes(group, scales):
    out = Quantized(torch.empty(101, 128, dtype=INT8).T, torch.empty(128, scales), group and (1, group))
    call = gemm("hopper", BF16, sizes=(128, 101, 64), quant=Quant(INT8, group=group), out=out)
    first, _ = launches_of(call, SM_90)
    assert all(stride % 16 == 0 for stride in first.arguments[1].out.descriptor.strides)
