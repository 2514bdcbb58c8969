"""Octile's experts beside vLLM's own, under its compiler and CUDA graphs. Most use vLLM's attention."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.compressed import WEIGHT_ONLY, save_weight_only
from support.machine import needs_hopper
from support.tiny_models import new_decoder, saved
from vllm_plugin.engines import isolated
from vllm_plugin.mixtures import QWEN2, QWEN3, new_gpt_oss, save_mxfp4
from vllm_plugin.quantized import (
    ROUTERS,
    SIZES,
    expected,
    median_error,
    new_model,
    save_compressed,
    save_fp8,
    served,
    typical_error,
)
from vllm_plugin.test_linear_gpu import OPTIONS, TEXTS, VARIABLES

pytestmark = [pytest.mark.gpu, needs_hopper]


def check_kernels(ours):
    print(f"{ours.operators}; late: {ours.late_kernels}")
    assert ours.operators["experts"] == 2
    assert not ours.late_kernels


@pytest.mark.parametrize(
    ("save", "stock_method"),
    [
        pytest.param(lambda folder: saved(new_model(**QWEN3), folder), "fp8_per_tensor", id="at load"),
        pytest.param(partial(save_compressed, scheme={"W8A8": ["re:.*_proj"]}, **QWEN3), None, id="int8"),
        pytest.param(partial(save_fp8, static=True, ignored=ROUTERS, **QWEN3), None, id="static"),
        # vLLM runs the shared expert on a second stream, beside the routed ones.
        pytest.param(partial(save_fp8, blocks=True, ignored=ROUTERS, **QWEN2), None, id="blocks"),
    ],
)
def test_as_accurate_as_vllms_kernels(tmp_path, save, stock_method):
    start = partial(isolated, served, folder := save(tmp_path), TEXTS, variables=VARIABLES, **OPTIONS)
    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(lambda method: start(quantization=method), ["octile", stock_method])
    exact = expected(folder, TEXTS, round_inputs=False)
    our_error, stock_error = (typical_error(each.log_probabilities, exact) for each in (ours, stock))
    print(f"errors: {our_error:.4f} and stock's {stock_error:.4f}")
    assert our_error < 1.25 * stock_error < 2  # two equally good engines differ by chance
    assert not stock.operators
    check_kernels(ours)


def save_floats(folder):
    saved(new_decoder(**SIZES | QWEN2).bfloat16(), folder)
    return folder, "octile_16bit"


def save_int4(folder):
    weights = {r"re:.*\.layers\.0\..*_proj": WEIGHT_ONLY["int4"]}
    weights[r"re:.*\.layers\.1\..*_proj"] = WEIGHT_ONLY["int4 with zero points"]
    return save_weight_only(new_model(**QWEN3).bfloat16(), weights, folder) / "floats", "octile"


@pytest.mark.parametrize("save", [save_floats, save_int4])
def test_16_bit_inputs_are_as_accurate_as_transformers(tmp_path, save):
    floats, method = save(tmp_path)
    ours = isolated(served, tmp_path, TEXTS, variables=VARIABLES, quantization=method, **OPTIONS)
    error = median_error(ours, floats, TEXTS, "bfloat16")
    print(f"error: {error:.2f} times transformers'")
    assert error < 1.5
    check_kernels(ours)


def test_gpt_oss_is_as_accurate_as_transformers(tmp_path):
    """Its window and sinks can be at fault too, so the other engines tell a fault in the experts from one there."""
    floats = save_mxfp4(new_gpt_oss(), tmp_path) / "floats"
    engines = {
        "stock, in bf16": (floats, None, "FLASH_ATTN"),
        "our experts": (tmp_path, "octile", "FLASH_ATTN"),
        "our experts and attention": (tmp_path, "octile", "CUSTOM"),
    }

    def start(folder, method, attention):
        options = OPTIONS | {"quantization": method, "attention_backend": attention}
        return isolated(served, folder, TEXTS, variables=VARIABLES, **options)

    with ThreadPoolExecutor() as pool:
        results = dict(zip(engines, pool.map(lambda each: start(*each), engines.values()), strict=True))
    errors = {name: median_error(each, floats, TEXTS, "bfloat16") for name, each in results.items()}
    print(f"errors, over transformers': {errors}")
    assert max(errors["our experts"], errors["our experts and attention"]) < 1.5, errors
    check_kernels(results["our experts"])
