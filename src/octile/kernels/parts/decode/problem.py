"""A decode kernel's arguments that both families build alike."""

from typing import Any, NamedTuple

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.terms import Terms
from octile.kernels.parts.attention.tiles import Work, work_of
from octile.kernels.parts.decode.partials import Partials, partials_of
from octile.kernels.parts.decode.routing import query_limit
from octile.kernels.parts.decode.shares import Teams, teams_of
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class Decoding(NamedTuple):
    """A decode kernel's last arguments, from which the joining kernel takes its own."""

    work: Work
    teams: Teams
    partials: Partials
    terms: Terms


def decode_launch(args: AttentionArgs, plan: Kernel, programs: int, operands: Any, terms: Terms, gpu: Gpu) -> Launch:
    """`programs` are what would fill the GPU."""
    work = work_of(args, gpu, plan.config.block_m)
    if args.packed:  # a limit that is always there, so that mixed batches need no kernel of their own
        work = work._replace(q_spans=work.q_spans._replace(longest=query_limit(args)))
    teams, programs = teams_of(args, plan.config.block_m, plan.config.block_n, programs)
    partials = partials_of(args, teams, plan.config.padded_v_dim)
    return Launch(plan, programs, (operands, *Decoding(work._replace(items=0), teams, partials, terms)))
