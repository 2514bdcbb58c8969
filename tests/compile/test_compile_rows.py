"""The row kernel compiles for each GPU, and on Hopper it moves whole vectors with few instructions."""

import re

import pytest
import torch
from offline import GFX942, SM_90, compile_call, count, each_gpu, instructions, launches_of, source_of

import octile

INT8, E4M3 = octile.Quant(torch.int8), octile.Quant(torch.float8_e4m3fn)


def rows(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def quantize(width, quant=INT8, **options):
    return lambda: octile.quantize(rows(3, width), quant, **options)


def add_and_norm(width, quant=INT8, norm=octile.rms_norm, **options):
    return lambda: norm(rows(3, width), rows(width), residual=rows(3, width), quant=quant, **options)


def with_everything(width, **options):
    quant = octile.Quant(torch.int8, smooth=rows(width, dtype=torch.float32), **options)
    return add_and_norm(width, quant, octile.layer_norm, bias=rows(width), keep=rows(3, width))


# No e5m2: Triton 3.6 converts to it as suits the first GPU that a process compiled for.
CALLS = {
    "gates in halves": quantize(4096, octile.Quant(torch.int8), activation=octile.Gated(limit=7.0, shift=1.0)),
    "swiglu in groups": quantize(1000, octile.Quant(torch.int8, group=48), activation="swiglu"),
    "static and misaligned": quantize(77, octile.Quant(torch.int8, scale=0.1, rounding="truncate")),
    "norm alone": add_and_norm(768, None),
    "everything, held": with_everything(1536, group=384, scale_dtype=torch.half),
    "everything, read again": with_everything(131_072),
}


@each_gpu
@pytest.mark.parametrize("name", CALLS)
def test_compiles(gpu, name):
    compile_call(CALLS[name], gpu)


def machine_code(call):
    (binary,) = compile_call(call, SM_90)
    return list(instructions(binary).values())


def registers(code):
    return 1 + max(int(number) for text in code for number in re.findall(r"\bR(\d+)", text))


@pytest.mark.parametrize(
    ("call", "loads", "most_per_element", "most_registers"),
    [
        pytest.param(quantize(4096), 4, 16, 64, id="int8"),
        pytest.param(quantize(4096, E4M3), 4, 16, 64, id="e4m3"),
        pytest.param(quantize(4096, octile.Quant(torch.int8, group=128)), 4, 20, 64, id="groups"),
        pytest.param(add_and_norm(4096), 12, 28, 80, id="rms_norm"),
        pytest.param(add_and_norm(4096, E4M3, octile.layer_norm), 12, 32, 80, id="layer_norm"),
    ],
)
def test_each_input_is_read_once_in_vectors(call, loads, most_per_element, most_registers):
    code, elements_per_thread = machine_code(call), 32
    assert count(code, "LDG") == count(code, r"LDG\.E\.128") == loads
    assert count(code, r"STG\.E\.64") == elements_per_thread // 8
    assert count(code, r"MUFU\.RCP") < elements_per_thread // 4, "something is divided for each element"
    assert len(code) <= most_per_element * elements_per_thread
    assert registers(code) <= most_registers


@pytest.mark.parametrize("call", [quantize(49_152), add_and_norm(32_768)], ids=["packed", "fp32"])
def test_wide_rows_are_held_without_spills(call):
    (launch,) = launches_of(call, SM_90)
    assert "reread" not in launch.kernel.name
    assert count(machine_code(call), r"\b(STL|LDL)") == 0


@pytest.mark.parametrize("call", [quantize(65_544), add_and_norm(32_776)], ids=["packed", "fp32"])
def test_wider_rows_are_shared_among_programs_that_all_run_at_once(call):
    (launch,) = launches_of(call, SM_90)
    assert launch.kernel.name.endswith("sections")
    assert launch.kernel.cooperative
    assert launch.programs % launch.arguments[1].sections == 0
    assert launch.programs * launch.kernel.warps * 32 * launch.kernel.registers <= SM_90.sms << 16
    (launch,) = launches_of(call, GFX942)
    assert launch.kernel.name.endswith("reread")


@pytest.mark.parametrize("width", [576, 768, 3584, 5120, 11_008, 14_336, 18_944, 28_672])
def test_little_of_a_tile_is_padding(width):
    (launch,) = launches_of(add_and_norm(width), SM_90)
    assert width <= launch.kernel.config.chunks * launch.kernel.config.columns <= 1.125 * width


def test_row_counts_and_strides_share_one_kernel():
    views = [rows(1, 512), rows(77, 512), rows(9, 1024)[:, :512], rows(4, 5, 512).transpose(0, 1)]
    launches = launches_of(lambda: [octile.quantize(x, INT8) for x in views], SM_90)
    assert len({source_of(launch, SM_90).key() for launch in launches}) == 1
