"""A report's arithmetic, and its file."""

import dataclasses
import json

import pytest

from octile.bench import Report, read_report
from octile.bench.harness.report import GroupResult, Measurement, write_report

FAST = Measurement("fast", 2e9, ["kernel"], {"octile": 10.0, "one": 90.0, "other": 80.0}, {"octile": 0.001})
SLOW = Measurement("slow", 2e9, ["kernel"], {"octile": 40.0, "one": 20.0, "other": 30.0}, {"octile": 0.001})
ALONE = dataclasses.replace(FAST, microseconds={"octile": 10.0})
GROUP = GroupResult("group", "A group", "TFLOP/s", [FAST, SLOW])
REPORT = Report("suite", "2030-01-01T00:00:00+00:00", "a card", {"torch": "2.11.0"}, [GROUP])


def test_ratios_are_to_the_fastest_peer():
    assert (FAST.ratio, SLOW.ratio) == (8.0, 0.5)
    assert GROUP.mean_ratio == pytest.approx(2.0)
    assert GROUP.worst is SLOW


def test_rates():
    assert FAST.rate("octile", "TFLOP/s") == 200
    assert FAST.rate("octile", "GB/s") == 200_000


def test_round_trip(tmp_path):
    write_report(REPORT, tmp_path / "report.json")
    assert read_report(tmp_path / "report.json") == REPORT
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "report.json"
    write_report(REPORT, path)
    with pytest.raises(TypeError):
        write_report(dataclasses.replace(REPORT, card=object()), path)
    assert read_report(path) == REPORT
    assert list(tmp_path.iterdir()) == [path]


def test_another_version_is_refused(tmp_path):
    path = tmp_path / "report.json"
    write_report(REPORT, path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="format version 2, and this Octile reads version 1"):
        read_report(path)


@pytest.mark.parametrize("text", ["", "{", "[]", "3", "{}", '{"version": 1}', '{"version": 1, "groups": [{}]}'])
def test_other_files_are_refused(tmp_path, text):
    path = tmp_path / "report.json"
    path.write_text(text)
    with pytest.raises(ValueError, match="is not a report"):
        read_report(path)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (dataclasses.replace(GROUP, title=None), "'title' is None"),
        (dataclasses.replace(GROUP, measurements=[]), "has no measurements"),
        (dataclasses.replace(GROUP, measurements=[FAST, ALONE]), "a peer in every case, or in none"),
    ],
)
def test_a_group_that_has_no_ratio_is_refused(tmp_path, group, message):
    write_report(dataclasses.replace(REPORT, groups=[group]), tmp_path / "report.json")
    with pytest.raises(ValueError, match=message):
        read_report(tmp_path / "report.json")
