"""Octile's linear layers beside vLLM's own, under its compiler and CUDA graphs. Both use vLLM's attention."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.compressed import WEIGHT_ONLY, save_weight_only
from support.machine import needs_hopper
from support.tiny_models import saved
from vllm_plugin.engines import isolated
from vllm_plugin.packed import ACT_ORDER, save_packed
from vllm_plugin.quantized import (
    FUSED,
    FUSED_WEIGHT_ONLY,
    expected,
    new_model,
    prompts,
    save_compressed,
    save_fp8,
    served,
    weight_only_error,
)

pytestmark = [pytest.mark.gpu, needs_hopper]

# The first steps are too long for a graph. Later ones run in piecewise graphs, and decoding in whole ones.
TEXTS = prompts(100, 28, 70, 9, 3, 5)
OPTIONS = {
    "compiled": True,
    "dtype": "bfloat16",
    "attention_backend": "FLASH_ATTN",
    "max_num_batched_tokens": 128,
    "compilation_config": {"cudagraph_capture_sizes": [4, 32]},
}
VARIABLES = {
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "VLLM_USE_DEEP_GEMM": "0",  # it compiles for minutes, and CUTLASS takes blocks too
}


@pytest.mark.parametrize(
    ("save", "stock_method", "operators"),
    [
        pytest.param(lambda folder: saved(new_model(), folder), "fp8_per_channel", FUSED, id="at load"),
        pytest.param(partial(save_compressed, scheme="W8A8", attention_bias=True), None, FUSED, id="int8"),
        pytest.param(partial(save_fp8, static=True), None, FUSED, id="static"),
        pytest.param(partial(save_fp8, blocks=True), None, {"norm_quantize": 3, "quantize": 2, "gemm": 8}, id="blocks"),
    ],
)
def test_as_accurate_as_vllms_kernels(tmp_path, save, stock_method, operators):
    start = partial(isolated, served, folder := save(tmp_path), TEXTS, variables=VARIABLES, **OPTIONS)
    with ThreadPoolExecutor() as pool:
        ours, stock = pool.map(lambda method: start(quantization=method), ["octile", stock_method])
    exact = expected(folder, TEXTS, round_inputs=False)
    our_error, stock_error = ((each.log_probabilities - exact).std() for each in (ours, stock))
    print(f"errors: {our_error:.4f} and stock's {stock_error:.4f}; {ours.operators}; late: {ours.late_kernels}")
    assert our_error < 1.25 * stock_error < 0.2  # two equally good engines differ by chance
    assert (ours.operators, stock.operators) == (operators, {})
    assert not ours.late_kernels


def save_int4_and_nvfp4(folder):
    weights = {r"re:.*\.0\..*_proj": WEIGHT_ONLY["int4"], r"re:.*\.1\..*_proj": WEIGHT_ONLY["nvfp4"]}
    return save_weight_only(new_model(attention_bias=True).bfloat16(), weights, folder)


def save_act_order(folder):
    return save_packed(new_model(mlp_bias=True).half(), ACT_ORDER, folder)


@pytest.mark.parametrize(("save", "dtype"), [(save_int4_and_nvfp4, "bfloat16"), (save_act_order, "float16")])
def test_4_bit_weights_are_as_accurate_as_their_floats(tmp_path, save, dtype):
    ours = isolated(served, folder := save(tmp_path), TEXTS, variables=VARIABLES, **OPTIONS | {"dtype": dtype})
    error = weight_only_error(ours, folder, TEXTS, dtype)
    print(f"error: {error:.2f} times transformers'; {ours.operators}; late: {ours.late_kernels}")
    assert error < 1.5
    assert ours.operators == FUSED_WEIGHT_ONLY
    assert not ours.late_kernels
