"""Compile what a public call would launch on a GPU that is not here, and read the machine code."""

import re

import pytest
from support.machine import thorough_case

pytest.importorskip("triton")

from sass import instructions

from octile.runtime.arguments import flatten
from octile.runtime.compile.compiler import Source
from octile.runtime.gpu import NAMED, Gpu
from octile.runtime.offline import dry_run

SM_80 = Gpu("cuda", 80, 108, 99 << 10, 40 << 20)  # with the least shared memory of the GPUs that share its tiles
SM_90 = NAMED["sm_90"]
GFX942 = Gpu("hip", "gfx942", 304, 64 << 10, 4 << 20, 64)
each_gpu = pytest.mark.parametrize("gpu", [SM_80, thorough_case(SM_90), GFX942], ids=lambda gpu: gpu.label)


def launches_of(call, gpu):
    """Plan `call` as if its tensors were on `gpu`, and return its launches."""
    with dry_run(gpu) as state:
        call()
    return state.launches


def source_of(launch, gpu):
    return Source(launch.kernel, flatten(launch.arguments, []), gpu)


def compile_launch(launch, gpu):
    binary = source_of(launch, gpu).compile()
    assert binary.code.startswith(b"\x7fELF")
    assert binary.shared_bytes <= gpu.shared_bytes
    return binary


def compile_call(call, gpu):
    """The binaries of a call's launches. Each fits the GPU."""
    launches = launches_of(call, gpu)
    assert launches
    return [compile_launch(launch, gpu) for launch in launches]


def main_loops(binary, product="GMMA"):
    """The instructions of each innermost loop that holds such a product: by default, a wgmma."""
    code = instructions(binary)
    products = [address for address, text in code.items() if product in text]
    # Retries of a barrier's wait lie after the last exit, and jump back without closing a loop.
    last_exit = max(address for address, text in code.items() if "EXIT" in text)
    jumps = [(re.search(r"BRA.*0x([0-9a-f]+)", text), end) for end, text in code.items() if end < last_exit]
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump]
    loops = [(begin, end) for begin, end in spans if any(begin <= address <= end for address in products)]
    innermost = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [[text for address, text in code.items() if begin <= address <= end] for begin, end in innermost]


def count(loop, pattern):
    return sum(bool(re.search(pattern, text)) for text in loop)


def _assert_one_barrier_before_each_release(loop):
    """It is ours under some Tritons, and their own under the others."""
    events = {
        "WARPGROUP.DEPBAR": "w",
        "BAR.SYNC": "b",
        "BAR.RED": "b",
        "SYNCS.ARRIVE.TRANS64.A1T0": "r",
        "GMMA": "p",
        "STSM": "s",
    }
    order = "".join(letter for text in loop for name, letter in events.items() if name in text)
    assert "wr" not in order.replace("s", ""), "a slot is released while other warps may read it"
    assert "wbbr" not in order, "a release has two barriers"


def _assert_lanes_meet_after_atomics(binary):
    """ptxas sends all lanes but one round an atomic addition, and may then forget to make them wait for that one."""
    code = instructions(binary)
    for address, text in code.items():
        if jump := re.match(r"@!?P\d BRA 0x([0-9a-f]+)", text):
            skipped = [code[at] for at in range(address, int(jump[1], 16), 16)][:16]
            if count(skipped, "SR_LTMASK") and count(skipped, "ATOMG") and len(skipped) < 16:
                assert "BSYNC" in code[int(jump[1], 16)], "a warp's lanes stay apart after an atomic"


def assert_fast_loops(binary, reloads=0):
    """`reloads` allows a step so many loads of values that were spilled before the loop."""
    loops = main_loops(binary)
    assert loops, "no loop holds a wgmma"
    for loop in loops:
        assert count(loop, r"\bSTL") == 0, "the main loop spills"
        assert count(loop, r"\bLDL") <= reloads, "the main loop spills"
        assert count(loop, "WARPGROUP.DEPBAR") < count(loop, "GMMA"), "ptxas serialized the wgmmas"
        _assert_one_barrier_before_each_release(loop)
    _assert_lanes_meet_after_atomics(binary)
    return loops
