"""Changes to PTX that Gluon cannot ask for. `kernels/sm90/marks.py` marks where a kernel wants them.

A marked span of PTX is `// begin NAME ARGUMENTS`, some instructions, and `// end NAME`. Each instruction is changed
where it stands, and keeps its operands.
"""

import re

_SPAN = re.compile(r"// begin (cluster|narrow|unsynced)( \d+)?\n.*?// end \1", re.S)
_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\.global\.mbarrier::complete_tx::bytes) (.*);")
_ARRIVAL = re.compile(r"(@%p\d+ )?mbarrier\.arrive\.shared::cta\.b64 _, \[(.*)\];")
_WGMMA = re.compile(r"(wgmma\.mma_async\.sync\.aligned\.m64n)\d+(k\S+) \{(.*?)\}")
_BARRIER = re.compile(r"^\s*bar(rier)?\.sync\s[^;]*;", re.M)
_LABEL = re.compile(r"^\$L__BB", re.M)
_MULTICAST = r"\1.shared::cluster\2.multicast::cluster \3, 3;"
_REMOTE_ARRIVAL = (
    r"{ .reg .b32 peer; mov.u32 peer, %cluster_ctarank; xor.b32 peer, peer, 1; mapa.shared::cluster.u32 peer, \2, peer;"
    r" \1mbarrier.arrive.shared::cluster.b64 _, [peer]; }"
)


def with_marks_applied(ptx: str) -> str:
    applied, spans = _SPAN.subn(_applied, ptx)
    if not spans == sum(ptx.count(f"// begin {name}") for name in ("cluster", "narrow", "unsynced")):
        raise RuntimeError("Triton separated the beginning of a marked span of PTX from its end")
    return applied


def _applied(span: re.Match[str]) -> str:
    text, name, width = span[0], span[1], span[2]
    if name == "unsynced":
        if _LABEL.search(text):  # other code, which needs its barriers, could lie between the marks
            raise RuntimeError(f"Triton put a branch into a span that is to lose its barriers:\n{text}")
        return _BARRIER.sub("", text)
    if name == "narrow":
        text, changed = _WGMMA.subn(lambda wgmma: _narrowed(wgmma, int(width)), text)
    else:
        text, loads = _LOAD.subn(_MULTICAST, text)
        text, arrivals = _ARRIVAL.subn(_REMOTE_ARRIVAL, text)
        changed = loads + arrivals
    if not 0 < changed == len(re.findall(r"cp\.async\.bulk|mbarrier\.arrive|wgmma\.mma_async", span[0])):
        raise RuntimeError(f"Triton wrote instructions whose {name} form Octile does not know:\n{span[0]}")
    return text


def _narrowed(wgmma: re.Match[str], width: int) -> str:
    """A thread's registers hold the accumulator from left to right, two for every four columns."""
    registers = ",".join(wgmma[3].split(",")[: width // 2])
    return f"{wgmma[1]}{width}{wgmma[2]} {{{registers}}}"
