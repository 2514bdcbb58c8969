"""Measure one case: no contender is timed before its result has been checked."""

import torch

from octile import trace
from octile.bench.harness import timing
from octile.bench.harness.report import OURS, Measurement
from octile.bench.harness.suite import Case, Contender, Trial


class WrongResultError(RuntimeError):
    """A contender's result is not the reference's, so its time would mean nothing."""


@torch.no_grad()
def measure(case: Case, device: torch.device) -> Measurement:
    """Check and time every contender of `case` on `device`."""
    torch.manual_seed(0)
    sets = 1 if case.on_host else timing.buffer_sets(case.input_bytes, device)
    trials = case.rotation(device, sets) if case.rotation else [case.prepare(device) for _ in range(sets)]
    checked = trials[0]
    with checked.context():
        with trace() as calls:
            checked.ours()
        for _ in range(2 * case.on_host):  # so that the checked call runs from a cached plan, as the timed ones do
            checked.ours()
        result = checked.ours()
    errors = {OURS: checked.error(result)}
    del result  # a peer may need its memory
    errors |= {name: checked.peer_errors.get(name, checked.error)(call()) for name, call in checked.peers.items()}
    for name, error in errors.items():
        require(name, case.name, error, case.tolerance if name == OURS else case.peer_tolerance or case.tolerance)
    rotations = {name: [_contenders(trial)[name] for trial in trials] for name in errors}
    absent = {}
    for name in (*checked.optional_peers, *checked.fallback_peers):
        if name in checked.fallback_peers and len(errors) > 1:
            break
        try:
            errors[name], rotations[name] = _admit(name, case, trials)
        except Exception as error:  # another library's kernels and compilers may raise anything
            absent[name] = str(error).strip().partition("\n")[0] or repr(error)
    if case.on_host:
        firsts = {name: rotation[0] for name, rotation in rotations.items()}
        microseconds = timing.race_on_host(firsts, {OURS: checked.context})
    else:
        microseconds = timing.race(rotations, case.haste)
    return Measurement(case.name, case.work, [call.name for call in calls], microseconds, errors, absent)


def require(contender: str, case: str, error: float, tolerance: float) -> None:
    """Raise WrongResultError unless `error` is within `tolerance`."""
    if not error <= tolerance:  # a NaN fails too
        raise WrongResultError(
            f"{contender} is wrong on {case}: its error is {error:.3g}, and at most {tolerance:g} would do"
        )


def _admit(name: str, case: Case, trials: list[Trial]) -> tuple[float, list[Contender]]:
    """Build and check an optional peer. Return its error, and its call in each trial."""
    peers = [{**trial.optional_peers, **trial.fallback_peers}[name]() for trial in trials]
    call, check, tolerance = peers[0]
    error = (check or trials[0].error)(call())
    require(name, case.name, error, tolerance or case.tolerance)
    return error, [peer.call for peer in peers]


def _contenders(trial: Trial) -> dict[str, Contender]:
    return {OURS: trial.ours, **trial.peers}
