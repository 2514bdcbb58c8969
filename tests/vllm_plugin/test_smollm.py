"""A real model's greedy text."""

from vllm_plugin.engines import SMOLLM, downloaded, engine, isolated


def complete(folder):
    from vllm import SamplingParams

    (answer,) = engine(folder).generate("The capital of France is", SamplingParams(temperature=0, max_tokens=4))
    return answer.outputs[0].text


def test_completion():
    assert "Paris" in isolated(complete, downloaded(SMOLLM))
