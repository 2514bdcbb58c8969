"""A decode kernel's arguments that both families build alike."""

from typing import Any, NamedTuple

from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Work, work_of
from octile.kernels.parts.decode.partials import Partials, partials_of
from octile.kernels.parts.decode.routing import query_limit
from octile.kernels.parts.decode.shares import Teams, teams_of
from octile.operands.calls import AttentionCall
from octile.runtime.gpu import Gpu
from octile.runtime.plan import Launch, Plan


class Decoding(NamedTuple):
    """A decode kernel's last arguments, from which the joining kernel takes its own."""

    work: Work
    teams: Teams
    partials: Partials
    terms: Terms


def decode_launch(call: AttentionCall, plan: Plan, programs: int, operands: Any, terms: Terms, gpu: Gpu) -> Launch:
    """`programs` are what would fill the GPU."""
    work = work_of(call, gpu, plan.config.block_m)
    if call.packed:  # a limit that is always there, so that mixed batches need no kernel of their own
        work = work._replace(q_spans=work.q_spans._replace(longest=query_limit(call)))
    teams, programs = teams_of(call, plan.config.block_m, plan.config.block_n, programs)
    partials = partials_of(call, teams, plan.config.padded_v_dim)
    return Launch(plan, programs, (operands, *Decoding(work._replace(items=0), teams, partials, terms)))
