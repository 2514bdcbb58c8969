"""A real model's greedy text equals transformers', with prefix caching and chunked prefill on."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers
from support.machine import HAS_GPU
from support.tiny_models import require_hub
from vllm_plugin.engines import SMOLLM, downloaded, engine, environment, isolated

pytestmark = pytest.mark.skipif(HAS_GPU, reason="in 16 bits, two right engines may choose different words")
STORY = (
    "The lighthouse stood on a rock a mile from the shore. Its keeper rowed to the village once a week for bread, oil "
    "and letters, and in winter he sometimes could not go for a month. "
)
PROMPTS = [STORY + "One night", "The capital of France is", STORY + "His only friend was"]
NEW_TOKENS, CHUNK = 8, 24


@pytest.fixture(scope="module")
def smollm():
    require_hub()
    return downloaded(SMOLLM)


def transformers_texts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    outputs = [model.generate(**each, max_new_tokens=NEW_TOKENS, do_sample=False) for each in inputs]
    return [tokenizer.decode(output[0, -NEW_TOKENS:]) for output in outputs]


def complete(folder, **options):
    """Return the texts, the tokens of the last prompt that were found in the cache, and each rank's back ends."""
    from vllm import SamplingParams

    llm = engine(folder, enable_prefix_caching=True, max_num_batched_tokens=CHUNK, **options)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    results = [*llm.generate(PROMPTS[:-1], sampling), *llm.generate(PROMPTS[-1:], sampling)]
    return [each.outputs[0].text for each in results], results[-1].num_cached_tokens, llm.apply_model(back_ends)


def back_ends(model):
    return {type(layer.impl).__name__ for layer in model.modules() if hasattr(layer, "kv_cache")}


def test_greedy_text(smollm):
    texts, cached, ranks = isolated(complete, smollm)
    assert texts == transformers_texts(smollm)
    assert cached > CHUNK
    assert ranks == [{"OctileAttention"}]


def with_even_heads(folder, new_folder):
    """Save the same function with a fourth group of heads whose weights are zero. Two ranks cannot share three."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, layer in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "o_proj")):
            axis = int(name.endswith("o_proj"))
            zeros = torch.zeros_like(layer.weight.chunk(3, axis)[0])
            layer.weight = torch.nn.Parameter(torch.cat([layer.weight, zeros], axis))
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    model.save_pretrained(new_folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(new_folder)
    return new_folder


def test_two_tensor_parallel_ranks(smollm, tmp_path):
    variables = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # to send `back_ends` to the ranks
    texts, _, ranks = isolated(complete, with_even_heads(smollm, tmp_path), tensor_parallel_size=2, variables=variables)
    assert texts == transformers_texts(smollm)
    assert ranks == [{"OctileAttention"}] * 2


@contextmanager
def server(*arguments):
    """Yield a function that posts to a `vllm serve` on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        *arguments,
        f"--host={host}",
        f"--port={port}",
    ]
    opener = build_opener(ProxyHandler({}))

    def post(path, **body):
        request = Request(
            f"http://{host}:{port}{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return json.load(opener.open(request))

    def is_up():
        with suppress(OSError):
            return opener.open(f"http://{host}:{port}/health")

    with environment(VLLM_ENABLE_V1_MULTIPROCESSING="1") as env:
        process = subprocess.Popen(command, env=env, start_new_session=True)
        try:
            while not is_up():
                assert process.poll() is None, "the server exited"
                time.sleep(0.5)
            yield post
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # its engine and its worker too
            process.wait()


@pytest.mark.timeout(900)
def test_serve(smollm):
    small = "--max-model-len=256", "--max-num-seqs=4", "--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.02"
    with server(smollm, "--attention-backend", "CUSTOM", "--dtype=float32", "--enforce-eager", *small) as post:
        answer = post("/v1/completions", prompt=PROMPTS[0], max_tokens=NEW_TOKENS, temperature=0)
    assert answer["choices"][0]["text"] == transformers_texts(smollm)[0]
