"""What `octile quantize` writes in 4 bits, and for mixtures of experts, runs in an engine as it does in `Decoder`."""

import pytest
from support.tiny_models import new_decoder, saved
from vllm_plugin.engines import isolated
from vllm_plugin.mixtures import QWEN3, new_gpt_oss
from vllm_plugin.quantized import REPLY, SIZES, prompts, served

from octile.models import Decoder
from octile.models._tokens import Tokens

TEXTS = prompts(3, 10, 6)
MIXTRAL = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": lambda: new_decoder(**SIZES),
    "qwen3_moe": lambda: new_decoder(**SIZES | QWEN3),
    "mixtral": lambda: new_decoder(**SIZES | MIXTRAL),
    "gpt_oss": new_gpt_oss,
}


def log_probabilities(decoder):
    network = decoder._network
    hidden = network.prefill([Tokens([*text, *REPLY[:-1]]) for text in TEXTS]).hidden
    return network._logits(hidden).log_softmax(1).cpu()


@pytest.mark.parametrize("quantization", ["octile", pytest.param(None, marks=pytest.mark.gpu, id="stock")])
@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("llama", "int4"),
        ("llama", "mxfp4"),
        ("qwen3_moe", "int4"),
        ("qwen3_moe", "fp8"),
        ("mixtral", "mxfp4"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_an_engine_gives_the_decoders_results(tmp_path, family, weights, quantization):
    floats = saved(MODELS[family]().bfloat16(), tmp_path / "floats")
    decoder = Decoder.from_pretrained(floats, weights=weights)
    decoder.save_pretrained(tmp_path / weights)
    result = isolated(served, tmp_path / weights, TEXTS, dtype="bfloat16", quantization=quantization)
    expected, unrounded = log_probabilities(decoder), log_probabilities(Decoder.from_pretrained(floats))
    error, rounding = ((x - expected).norm(dim=1).median() for x in (result.log_probabilities, unrounded))
    assert error < (1.5 if weights == "fp8" else 0.3) * rounding  # 8-bit inputs round afresh in each
