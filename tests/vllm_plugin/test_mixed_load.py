"""An engine under a load that preempts, aborts and finds prefixes gives no NaN, never hangs, and compiles nothing."""

import math
import random
import time
from collections import Counter

from support.machine import HAS_GPU
from vllm_plugin import tiny
from vllm_plugin.engines import isolated

SECONDS = 120 if HAS_GPU else 20
IN_FLIGHT, MOST_NEW, MOST_UNSEEN, PAGE_SIZE = 12, 40, 20, 16
PAGES = tiny.LONGEST // PAGE_SIZE + 2  # little more than the longest request's


def under_load(folder, **options):
    """Count what happened. A kernel that start-up did not load would raise, and a hang would run out of time."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler

    counts, preempt = Counter(), Scheduler._preempt_request

    def counted_preempt(*args, **keywords):
        counts["preempted"] += 1
        return preempt(*args, **keywords)

    Scheduler._preempt_request = counted_preempt
    engine = tiny.start_llama(folder, num_gpu_blocks_override=PAGES, **options).llm_engine
    rng, prefixes, running, end = random.Random(0), tiny.prompts(), [], time.monotonic() + SECONDS

    def submit():
        prefix = rng.choice(prefixes)
        prompt = prefix[: rng.randint(0, len(prefix))] + rng.choices(
            range(tiny.VOCABULARY), k=rng.randint(1, MOST_UNSEEN)
        )
        sampling = SamplingParams(
            temperature=0, max_tokens=rng.randint(1, MOST_NEW), ignore_eos=True, detokenize=False, logprobs=1
        )
        running.append(str(counts["submitted"]))
        engine.add_request(running[-1], {"prompt_token_ids": prompt}, sampling)
        counts["submitted"] += 1

    while (is_open := time.monotonic() < end) or running:
        while is_open and len(running) < IN_FLIGHT:
            submit()
        if rng.random() < 0.05:
            engine.abort_request([running.pop(rng.randrange(len(running)))])
            counts["aborted"] += 1
        for result in (result for result in engine.step() if result.finished):
            running.remove(result.request_id)
            values = [entry.logprob for step in result.outputs[0].logprobs for entry in step.values()]
            counts.update(finished=1, hits=bool(result.num_cached_tokens), nan=not all(map(math.isfinite, values)))
    return counts


def test_preemptions_aborts_and_prefix_hits(llama):
    counts = isolated(under_load, llama, **tiny.ALL_IN_8_BITS, **({"dtype": "bfloat16"} if HAS_GPU else {}))
    print(counts)
    assert counts["nan"] == 0
    assert counts["finished"] + counts["aborted"] == counts["submitted"]
    assert min(counts[name] for name in ("preempted", "aborted", "hits")) > 0
