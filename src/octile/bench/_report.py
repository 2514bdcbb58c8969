"""A benchmark's figures, and the JSON file that keeps them."""

import json
import os
import platform
import statistics
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path

import torch

from octile._version import VERSION
from octile.bench._suite import Unit
from octile.runtime.files import write_whole

OURS = "octile"

_FORMAT_VERSION = 1
_WORK_PER_MICROSECOND = {"TFLOP/s": 1e6, "GB/s": 1e3}


@dataclass(frozen=True)
class Measurement:
    """One case's figures. `microseconds` and `errors` have an entry for each contender."""

    case: str
    work: float
    kernels: list[str]
    microseconds: dict[str, float]
    errors: dict[str, float]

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
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Report(suite, date, torch.cuda.get_device_name(device), versions, groups)


def write_report(report: Report, path: Path) -> None:
    """Write `report` as JSON. The file appears whole or not at all."""
    text = json.dumps({"version": _FORMAT_VERSION, **asdict(report)}, indent=2) + "\n"
    write_whole(path, text.encode())


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a file that `octile bench` wrote. Any other file, or another version of the format, raises ValueError."""
    try:
        fields = json.loads(Path(path).read_bytes())
        version = fields.pop("version")
        if version == _FORMAT_VERSION:
            groups = [
                GroupResult(**group | {"measurements": [Measurement(**row) for row in group["measurements"]]})
                for group in fields["groups"]
            ]
            return Report(**fields | {"groups": groups})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not a report of `octile bench`: {error!r}") from error
    raise ValueError(f"{path} has format version {version!r}, and this Octile reads version {_FORMAT_VERSION}")
