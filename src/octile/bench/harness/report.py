"""A benchmark's figures, and the JSON file that keeps them."""

import json
import os
import platform
import statistics
import sys
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from octile._version import VERSION
from octile.bench.harness.suite import Unit
from octile.runtime.files import MOST_JSON_BYTES, read_whole, typed, write_whole

OURS = "octile"

_FORMAT_VERSION = 1
_LATER_FIELDS = ("absent", "details")  # of a measurement; the file keeps them in its group, by case
_WORK_PER_MICROSECOND = {"TFLOP/s": 1e6, "GB/s": 1e3, "tokens/s": 1e-6}
_LEAST_MICROSECONDS, _MOST_MICROSECONDS = 1e-3, 1e12


@dataclass(frozen=True)
class Measurement:
    """One case's figures. `microseconds` and `errors` have an entry for each contender."""

    case: str
    work: float
    kernels: list[str]
    microseconds: dict[str, float]
    errors: dict[str, float]
    absent: dict[str, str] = field(default_factory=dict)  # why each optional peer that has no time was left out
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # by contender: a suite's further figures

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min(time for name, time in self.microseconds.items() if name != OURS) / self.microseconds[OURS]

    def rate(self, contender: str, unit: Unit) -> float:
        """Return the contender's throughput, or in µs its time."""
        if unit == "µs":
            return self.microseconds[contender]
        return self.work / self.microseconds[contender] / _WORK_PER_MICROSECOND[unit]


@dataclass(frozen=True)
class GroupResult:
    """One group's measurements."""

    name: str
    title: str
    unit: Unit
    measurements: list[Measurement]

    @property
    def mean_ratio(self) -> float:
        """The geometric mean of the ratios."""
        return statistics.geometric_mean(measurement.ratio for measurement in self.measurements)

    @property
    def peers(self) -> list[str]:
        """The names of the other contenders. Without any, there are no ratios."""
        return list(dict.fromkeys(name for row in self.measurements for name in row.microseconds if name != OURS))

    @property
    def absences(self) -> list[str]:
        """One sentence for each reason that kept peers out of a race."""
        names: dict[str, dict[str, None]] = {}
        for row in self.measurements:
            for name, reason in row.absent.items():
                names.setdefault(reason, {})[name] = None
        return [f"{self.name} was raced without {' and '.join(peers)}: {reason}" for reason, peers in names.items()]

    @property
    def worst(self) -> Measurement:
        """The measurement with the lowest ratio."""
        return min(self.measurements, key=lambda measurement: measurement.ratio)


@dataclass(frozen=True)
class Report:
    """One run of a suite: when, on which card, with which releases, and what it measured."""

    suite: str
    date: str
    card: str
    versions: dict[str, str]
    groups: list[GroupResult]


def describe_run(suite: str, device: torch.device, groups: list[GroupResult]) -> Report:
    """Return a report of `groups`, as measured just now on `device`."""
    import triton  # not installed where there can be no GPU

    versions = {
        "octile": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": str(torch.version.cuda),
        "cudnn": str(torch.backends.cudnn.version()),
    }
    if vllm := sys.modules.get("vllm"):  # only a suite that races it imports it
        versions["vllm"] = vllm.__version__
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Report(suite, date, torch.cuda.get_device_name(device), versions, groups)


def write_report(report: Report, path: Path) -> None:
    """Write `report` as JSON. The file appears whole or not at all."""
    fields = {"version": _FORMAT_VERSION, **asdict(report)}
    for group in fields["groups"]:  # Octile 0.1 skips a group's unknown fields, but refuses a measurement's
        rows = group["measurements"]
        group |= {name: {row["case"]: each for row in rows if (each := row.pop(name))} for name in _LATER_FIELDS}
    write_whole(path, (json.dumps(fields, indent=2) + "\n").encode())


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a file that `octile bench` wrote. Any other file, or another version of the format, raises ValueError."""
    content = read_whole(Path(path), MOST_JSON_BYTES)
    try:
        fields = json.loads(content)
        if (version := typed(fields, "version", int)) == _FORMAT_VERSION:
            suite, date, card = (typed(fields, name, str) for name in ("suite", "date", "card"))
            groups = list(map(_group_of, typed(fields, "groups", list)))
            return Report(suite, date, card, typed(fields, "versions", dict), groups)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a report of `octile bench`: {error}") from error
    raise ValueError(f"{path} has format version {version}, and this Octile reads version {_FORMAT_VERSION}")


def _group_of(fields: Any) -> GroupResult:
    name, title, unit = (typed(fields, key, str) for key in ("name", "title", "unit"))
    if not (rows := typed(fields, "measurements", list)):
        raise ValueError(f"the group {name!r} has no measurements")
    later = {key: typed(fields, key, dict) for key in _LATER_FIELDS if key in fields}
    group = GroupResult(name, title, unit, [_measurement_of(row, later) for row in rows])
    if group.peers and any(len(row.microseconds) < 2 for row in group.measurements):
        raise ValueError(f"the group {name!r} needs a time for a peer in every case, or in none")
    return group


def _measurement_of(fields: Any, later: dict[str, Any]) -> Measurement:
    case, times = typed(fields, "case", str), typed(fields, "microseconds", dict)
    if OURS not in times:
        raise ValueError(f"the case {case!r} needs a time for {OURS}")
    for name, time in times.items():
        if type(time) not in (int, float) or not _LEAST_MICROSECONDS <= time <= _MOST_MICROSECONDS:
            raise ValueError(f"{name!r} cannot have taken {time!r:.40} µs on {case!r}")
    row = Measurement(**fields, **{key: typed(cases, case, dict) for key, cases in later.items() if case in cases})
    for name in row.absent:
        typed(row.absent, name, str)
    return row
