"""One vLLM engine with seeded random weights, which answers its parent's calls.

This file is run as a script and imports nothing of Octile, so that a stock engine's process holds none of it, and
Octile's own import counts in its start-up.
"""

import hashlib
import json
import math
import os
import sys
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

_LOAD_FORMAT = "seeded-random"
_SCORE_SPREAD = 2  # the standard deviation of attention's scores. Near 0, attending to the wrong keys would not show
_CODE_SPREAD = 64  # of fp8 weights; e4m3 saturates at seven times this
_INT4_SPREAD = 4.6  # of 16 equally likely codes
_E2M1_SPREAD = 2.9  # likewise
_E8M0_BIAS = 127
_LEAST_MEMORY = 0.01  # the cache's size is given in bytes, so this only keeps vLLM from claiming the whole card
_LONGEST_NAME = 200
_FORCING_BIAS = 100.0  # logits have a spread near 1


@torch.no_grad()
def fill_weights(model: torch.nn.Module, gains: Mapping[str, float]) -> None:
    """Give each parameter values that depend on its name and shape alone, and keep activations near a spread of 1.

    vLLM's own dummy weights are so small that they are zeros in fp8, on which a GPU draws less power and runs faster.

    Args:
        gains: A factor for each weight whose name ends in its key.
    """
    parameters = {name: _unpadded(model, name, parameter) for name, parameter in model.named_parameters()}
    for name, parameter in parameters.items():
        noise = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        drawn: dict[str, Any] = {"size": parameter.shape, "generator": noise, "device": parameter.device}
        codes_name, is_scale, _ = name.rpartition("_scale")
        if is_scale:
            if (step := _step(codes_name, parameters)) is None:  # the cache's scales stay at vLLM's default
                continue
            step *= _gain(codes_name, gains)
            if parameter.dtype == torch.uint8:  # MXFP4's scales are exponents, which this rounds down or up
                parameter.copy_(torch.rand(**drawn).add_(_E8M0_BIAS + math.log2(step)).floor_())
            else:
                parameter.uniform_(0.75 * step, 1.25 * step, generator=noise)
        elif name.endswith("_packed"):
            parameter.view(torch.uint8).random_(256, generator=noise)
        elif parameter.dtype == torch.uint8:
            parameter.copy_(torch.randint(256, dtype=torch.uint8, **drawn))
        elif parameter.ndim < 2:
            parameter.fill_(name.endswith("weight"))  # a norm's gain is 1, and a bias is 0
        else:
            spread = (
                _CODE_SPREAD if parameter.itemsize == 1 else _spread(name, parameter.shape[-1]) * _gain(name, gains)
            )
            parameter.copy_(torch.randn(**drawn).mul_(spread))


def _unpadded(model: torch.nn.Module, name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Return the part of a parameter that a checkpoint would fill. Some of vLLM's kernels pad gpt-oss's experts."""
    layer, _, tensor = name.rpartition(".")
    if not tensor.startswith(("w13_", "w2_")):
        return parameter
    moe: Any = model.get_submodule(layer).moe_config
    hidden = moe.hidden_dim_unpadded, moe.hidden_dim
    width = moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition
    axes = (width, hidden) if tensor.startswith("w13_") else (hidden, width)
    for axis, (stored, padded) in enumerate(axes[: parameter.ndim - 1], 1):
        parameter = parameter.narrow(axis, 0, parameter.shape[axis] * stored // padded)
    return parameter


def _step(name: str, parameters: Mapping[str, torch.Tensor]) -> float | None:
    """Return the mean scale for a quantized weight's codes, or None if there is no such weight."""
    if (codes := parameters.get(name)) is not None:
        values, spread = (2, _E2M1_SPREAD) if codes.dtype == torch.uint8 else (1, _CODE_SPREAD)  # in each byte
        return _spread(name, values * codes.shape[-1]) / spread
    words = parameters.get(f"{name}_packed")
    return None if words is None else _spread(name, 8 * words.shape[-1]) / _INT4_SPREAD


def _gain(name: str, gains: Mapping[str, float]) -> float:
    return math.prod(gain for ending, gain in gains.items() if name.endswith(ending))


def _spread(name: str, depth: int) -> float:
    if "embed" in name:
        return 1
    return float(((_SCORE_SPREAD if "qkv" in name else 1) / depth) ** 0.5)


def milliseconds_by_name(kernels: Iterable[tuple[int, int, str]]) -> dict[str, float]:
    """Sum `(start, end, name)`, in nanoseconds, with the largest first.

    A kernel that starts early under PDL is charged only from the end of the one before, so the sums add up to the time
    that the GPU was busy.
    """
    totals: Counter[str] = Counter()
    busy_until = 0
    for start, end, name in sorted(kernels):
        totals[name[:_LONGEST_NAME]] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return {name: nanoseconds / 1e6 for name, nanoseconds in totals.most_common()}


def _model_folder(config: dict[str, Any]) -> Path:
    """The path is in the key of vLLM's compile cache, so it must be the same on every run."""
    from vllm import envs

    text = json.dumps(config, sort_keys=True)
    folder = Path(envs.VLLM_CACHE_ROOT, "octile-bench", hashlib.sha256(text.encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{os.getpid()}.draft"  # another engine may be reading the file
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / "config.json")
    return folder


def _register_loader(gains: Mapping[str, float]) -> None:
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader(_LOAD_FORMAT)
    class Loader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            """There are no files."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            fill_weights(model, gains)


class Worker:
    """The calls that the parent may make. Their arguments and results are plain data."""

    def start(self, config: dict[str, Any], options: dict[str, Any], gains: Mapping[str, float]) -> str:
        """Build the engine, have it answer one request, and return vLLM's version."""
        import vllm

        _register_loader(gains)
        self._llm = vllm.LLM(
            str(_model_folder(config)),
            load_format=_LOAD_FORMAT,
            skip_tokenizer_init=True,
            gpu_memory_utilization=_LEAST_MEMORY,
            stream_interval=config["max_position_embeddings"],  # only the first token and the last are handed over
            **options,
        )
        self.answer([[0]], 2)
        torch.cuda.empty_cache()  # other engines share the card
        return str(vllm.__version__)

    def answer(self, prompts: list[list[int]], new_tokens: int, forced: list[int] | None = None) -> dict[str, Any]:
        """Submit all prompts, decode greedily to the end, and return times in seconds from the first submission.

        With `forced`, each request repeats its own token, whose log-probabilities are returned. Engines then see the
        same tokens at every step, however they round.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        greedy = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, "detokenize": False}
        # vLLM 0.26 mixes up requests' `allowed_token_ids` when it reorders a batch, as it does for MLA.
        forcing = [{"logit_bias": {token: _FORCING_BIAS}, "logprobs": 0} for token in forced or ()]
        forcing = forcing or [{}] * len(prompts)
        samplings = [SamplingParams(output_kind=RequestOutputKind.DELTA, **greedy, **each) for each in forcing]
        first_token: dict[int, float] = {}
        outputs: list[list[Any]] = [[] for _ in prompts]
        start = time.perf_counter()
        for number, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            engine.add_request(str(number), {"type": "token", "prompt_token_ids": prompt}, sampling)
        submitted = time.perf_counter() - start
        while engine.has_unfinished_requests():
            for output in engine.step():
                first_token.setdefault(int(output.request_id), time.perf_counter() - start)
                outputs[int(output.request_id)].append(output)
        seconds = time.perf_counter() - start
        parts = [[output.outputs[0] for output in request] for request in outputs]
        return {
            "seconds": seconds,
            "submitted": submitted,
            "first_token": list(first_token.values()),
            "cached": [request[0].num_cached_tokens for request in outputs],
            "generated": [sum(len(part.token_ids) for part in request) for request in parts],
            "logprobs": [
                step[token].logprob
                for token, request in zip(forced or (), parts, strict=False)
                for part in request
                for step in part.logprobs
            ],
        }

    def profile(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        """Return what `answer` does, with the milliseconds of each kernel."""
        device = "CUDA" if torch.cuda.is_available() else "CPU"
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device)]) as profile:
            answer = self.answer(prompts, new_tokens)
        assert profile.profiler is not None
        events = profile.profiler.kineto_results.events()  # `profile.events()` builds a tree, which takes minutes
        kernels = (
            (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in events
            if event.device_type().name == device and not event.is_user_annotation()
        )
        return answer | {"kernels": milliseconds_by_name(kernels)}


def _serve(parent: Connection) -> None:
    worker = Worker()
    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            return
        try:
            parent.send((getattr(worker, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            parent.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
