"""Marked PTX gets the forms that Gluon cannot ask for, and nothing is ever left in the wrong one."""

import pytest

from octile.runtime.compile.ptx import with_marks_applied

WGMMA = "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r0,%r1,%r2,%r3,%r4,%r5,%r6,%r7}, {%r8}, %rd1;\n"
LOAD = "@%p1 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%r1], [%rd1, {%r2}], [%r3];\n"
ARRIVAL = "@%p2 mbarrier.arrive.shared::cta.b64 _, [%r4];\n"


def marked(name, text):
    return f"// begin {name}\n{text}// end {name.split()[0]}\n"


def test_only_marked_wgmmas_are_narrowed():
    narrow = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r0,%r1,%r2,%r3}, {%r8}, %rd1;\n"
    assert with_marks_applied(WGMMA + marked("narrow 8", WGMMA * 2)) == WGMMA + marked("narrow 8", narrow * 2)


def test_only_marked_loads_and_arrivals_reach_the_other_cta():
    plain, load, arrival, _ = (
        with_marks_applied(LOAD + marked("cluster", LOAD + ARRIVAL)).replace("// begin cluster\n", "").splitlines()
    )
    assert plain == LOAD.strip()
    assert "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%r1]" in load
    assert load.endswith("[%r3], 3;")
    assert "mapa.shared::cluster.u32 peer, %r4, peer; @%p2 mbarrier.arrive.shared::cluster.b64 _, [peer];" in arrival


def test_only_marked_barriers_are_dropped():
    barrier = "\tbar.sync \t2, 128;\n"
    applied = with_marks_applied(barrier + marked("unsynced", barrier + ARRIVAL + barrier) + barrier)
    assert applied.split() == (barrier + marked("unsynced", ARRIVAL) + barrier).split()


@pytest.mark.parametrize(
    "ptx",
    [
        marked("narrow 8", ""),
        marked("narrow 8", WGMMA + ARRIVAL),
        marked("cluster", LOAD.replace("bytes", "bytes.L2::cache_hint")),
        f"// begin cluster\n{LOAD}",
        f"// begin narrow 8\n{WGMMA}{marked('narrow 8', WGMMA)}",
        marked("unsynced", "$L__BB0_7:\n"),
    ],
    ids=["empty", "mixed", "unknown form", "no end", "shared end", "a branch"],
)
def test_a_span_that_cannot_be_changed_whole_is_refused(ptx):
    with pytest.raises(RuntimeError, match="Triton"):
        with_marks_applied(ptx)
