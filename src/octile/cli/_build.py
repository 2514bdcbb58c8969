"""`octile build`: compile a kernel pack."""

import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from octile.bench import _SUITES
from octile.bench.packs import calls_of_suites
from octile.cli import _calls
from octile.cli._terminal import fail, stdout, warn, with_progress, working
from octile.operands.checks import check_choice
from octile.runtime.calls import Hook, PublicCall, leaves
from octile.runtime.gpu import NAMED, Gpu, is_interpreting, named_gpu
from octile.runtime.packs.pack import check_destination, write_pack
from octile.runtime.packs.presets import PRESETS

if TYPE_CHECKING:
    from octile.runtime.packs.requests import Requests, Saved

_PRESET_NAMES = (*PRESETS, "all", "benchmarks")
_MOST_JOBS = 16  # by default; each takes most of a gigabyte


def _repeated(flag: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.", show_default=False, **limits)


def build(
    out: Annotated[Path, typer.Argument(help="The pack's folder: a new one, an empty one, or a pack to replace.")],
    archs: Annotated[list[str], _repeated("--arch", "ARCH", f"One of: {', '.join(NAMED)}.")],
    presets: Annotated[list[str] | None, _repeated("--preset", "NAME", f"One of: {', '.join(_PRESET_NAMES)}.")] = None,
    traces: Annotated[list[Path] | None, _repeated("--trace", "FILE", "What trace()'s save wrote.")] = None,
    packs: Annotated[
        list[Path] | None, _repeated("--from-pack", "PACK", "A pack to build again, which may be OUT itself.")
    ] = None,
    processors: Annotated[
        list[int] | None, _repeated("--processors", "N", "Plan for a card of this size.", min=1)
    ] = None,
    modules: Annotated[
        list[str] | None, _repeated("--import", "MODULE", "Defines hooks that a trace or a pack names.")
    ] = None,
    skip_hooks: Annotated[
        bool, typer.Option("--skip-hooks", help="Leave out kernels whose hooks are unknown.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes that compile; by default one a core.")] = None,
) -> None:
    """Compile a kernel pack from presets, saved traces or older packs. No GPU is needed."""
    if not (presets or traces or packs):
        fail(f"name what to build: --preset ({', '.join(_PRESET_NAMES)}), --trace FILE or --from-pack PACK")
    if importlib.util.find_spec("triton") is None or is_interpreting():
        fail("building needs Triton to be installed, and TRITON_INTERPRET to be unset")

    import triton

    from octile.runtime.packs import builder
    from octile.runtime.packs.requests import Requests, read_packs_calls, read_trace

    try:
        cards, imports = _cards(archs, processors or []), tuple(modules or ())
        for preset in presets or ():
            check_choice("--preset", preset, _PRESET_NAMES)
        check_destination(out)
        saved = {path: read_trace(path) for path in traces or ()} | {
            path: read_packs_calls(path) for path in packs or ()
        }
        hooks = _import_hooks(imports)
        saved = {path: _with_known_hooks(each, hooks, skip_hooks) for path, each in saved.items()}
        requests = Requests(plan := partial(_calls.plan, modules=imports))
        with working("Planning"):
            for path, each in saved.items():
                _add_saved(requests, path, each, archs, cards if processors else [])
            for gpu in cards:
                _add_presets(requests, presets or [], gpu)
        wanted = sorted(requests.by_key.values(), key=lambda request: (request.arch, request.name))
        counts = Counter(request.arch for request in requests.by_key.values())
        if bare := [arch for arch in archs if arch not in counts]:
            fail(f"there is nothing to build for {', '.join(bare)}")
        with closing(builder.build(wanted, plan, jobs or _default_jobs())) as built:
            binaries = {request.key: binary for request, binary in with_progress(built, "Compiling", len(wanted))}
        write_pack(out, [(each.entry(binaries[each.key]), binaries[each.key]) for each in wanted], requests.sample)
    except (ValueError, builder.BuildError) as error:
        fail(error)
    listed = ", ".join(f"{count} for {arch}" for arch, count in counts.items())
    stdout.print(f"Wrote {out} with Triton {triton.__version__}. Kernels: {listed}", soft_wrap=True)


def _cards(archs: list[str], processors: list[int]) -> list[Gpu]:
    usual = map(named_gpu, dict.fromkeys(archs))
    return [gpu._replace(sms=count) for gpu in usual for count in processors or [gpu.sms]]


def _default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_JOBS)


def _add_presets(requests: "Requests", names: list[str], gpu: Gpu) -> None:
    chosen = [name for name in PRESETS if name in names or "all" in names]
    calls = [example.call for name in chosen for example in _calls.preset(name, gpu)]
    for call in calls + (calls_of_suites(_SUITES, gpu) if "benchmarks" in names else []):
        requests.add(call, gpu)


def _add_saved(requests: "Requests", path: Path, saved: "Saved", archs: list[str], asked: list[Gpu]) -> None:
    """Plan a file's calls, and warn of each that no kernel takes."""
    if others := ", ".join(sorted(saved.archs - {*archs})):
        warn(f"{path} was made for {others}, which --arch does not name; its calls are planned for {', '.join(archs)}")
    cards_for = saved.cards(archs, asked)
    left_out: dict[tuple[str, str, str], list[PublicCall]] = {}
    for call, recorded in saved.calls:
        for gpu in cards_for(recorded.label, recorded):
            try:
                requests.add(call, gpu)
            except ValueError as error:
                left_out.setdefault((call.function, gpu.label, str(error)), []).append(call)
    for (_, arch, cause), (first, *rest) in left_out.items():
        warn(f"{path}: {first}{f' and {len(rest)} more' * bool(rest)} cannot be built for {arch}: {cause}")
    for guess in saved.guesses:
        for gpu in cards_for(guess.kernel.arch, None):
            if fault := requests.add_guess(guess, gpu):
                warn(f"{path}: {guess.kernel.name} is not rebuilt for {gpu.label}: {fault}")


def _import_hooks(modules: tuple[str, ...]) -> Collection[str]:
    if modules:
        sys.path.append(os.getcwd())
    try:
        return _calls.hooks_of(modules)
    except Exception as error:  # a user's module may raise anything
        fail(f"cannot import {', '.join(modules)}: {error!r}")


def _with_known_hooks(saved: "Saved", hooks: Collection[str], skip: bool) -> "Saved":
    reported = set()

    def is_known(name: str, call: PublicCall) -> bool:
        unknown = ", ".join(x.name for x in leaves(call) if isinstance(x, Hook) and x.hash not in hooks)
        fact = f"{name} has the hook {unknown}, and no module named by --import defines it as it was traced"
        if unknown and fact not in reported:
            reported.add(fact)
            warn(f"{fact}; it is left out") if skip else fail(f"{fact}; name its module, or pass --skip-hooks")
        return not unknown

    return saved._replace(
        calls=[(call, gpu) for call, gpu in saved.calls if is_known(f"a call of {call.function}", call)],
        guesses=[each for each in saved.guesses if not each.calls or is_known(each.kernel.name, each.calls[0])],
    )
