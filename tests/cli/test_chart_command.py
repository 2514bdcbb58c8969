"""`octile bench chart`."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from octile.bench import Report
from octile.bench.harness.report import GroupResult, Measurement, write_report
from octile.cli import app

matplotlib = pytest.importorskip("matplotlib")


def group(name, title, *peer_times):
    rows = [Measurement("case", 1.0, [], {"octile": 10.0, **times}, {}) for times in peer_times]
    return GroupResult(name, title, "µs", rows)


def save(path, suite, *groups, card="A card"):
    write_report(Report(suite, "2030-01-01T00:00:00+00:00", card, {}, list(groups)), Path(path))


def chart(*arguments):
    return CliRunner().invoke(app, ["bench", "chart", "--out", "chart.svg", *arguments])


def texts_of(*arguments):
    result = chart(*arguments)
    assert result.exit_code == 0, result.output
    return [text.text for text in ElementTree.parse("chart.svg").iterfind(".//{*}text")]


@pytest.fixture(autouse=True)
def _two_reports(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save("one.json", "one", group("a", "Long", {"x": 20.0}, {"x": 80.0}), group("b", "Short", {"x": 9.0, "y": 5.0}))
    save("two.json", "two", group("a", "Wide", {"z": 12.5}))


def test_every_group_has_its_work_its_peer_and_its_ratio():
    texts = texts_of("one.json", "two.json")
    assert texts[:3] == ["Long", "against x", "4.00×"]
    assert texts[3:6] == ["Short", "against the faster of x and y", "0.50×"]
    assert texts[6:9] == ["Wide", "against z", "1.25×"]
    assert texts[-1] == "Measured on one A card."


def test_groups_are_picked_ordered_and_titled():
    texts = texts_of("one.json", "two.json", "-g", "two/a | p = 0.1", "-g", "one/b||the best")
    assert texts[:6] == ["p = 0.1", "against z", "1.25×", "Short", "against the best", "0.50×"]
    assert "Long" not in texts


def test_text_stays_text():
    title = r"$\frac{1}{$ <b>&amp; 速度"
    save("odd.json", "odd", group("a", title, {"\x1b[1m\ud800": 10.0}), card="$x^2$")
    texts = texts_of("odd.json")
    assert (texts[0], texts[1], texts[-1]) == (title, r"against \x1b[1m\ud800", "Measured on one $x^2$.")


def test_the_same_reports_give_the_same_bytes():
    texts_of("one.json")
    first = Path("chart.svg").read_bytes()
    Path("one.json").write_text(Path("one.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True}):
        texts_of("one.json")
    assert Path("chart.svg").read_bytes() == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one.json", "other-card.json"], "one.json is from A card, and other-card.json is from Another"),
        (["one.json", "again.json"], "one/a is in both one.json and again.json"),
        (["one.json", "-g", "two/a|Title"], "no group 'two/a'; choose from one/a, one/b"),
        (["empty.json"], "no groups to draw"),
        (["missing.json"], "cannot read missing.json"),
        (["chart.svg"], "chart.svg is not a report"),
        (["one.json", "--out", "two.json"], "must end in .svg"),
        (["one.json", "--out", "missing/chart.svg"], "cannot write missing/chart.svg"),
    ],
)
def test_a_refusal_leaves_the_old_chart(arguments, message):
    save("other-card.json", "two", card="Another")
    save("again.json", "one", group("a", "Long", {"x": 20.0}))
    save("empty.json", "one")
    Path("chart.svg").write_text("old")
    result = chart(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert Path("chart.svg").read_text() == "old"


@pytest.mark.parametrize("time", [0, -1.0, float("nan"), float("inf"), "fast", None, True])
def test_an_impossible_time_is_refused(time):
    Path("two.json").write_text(Path("two.json").read_text().replace("12.5", json.dumps(time)))
    assert f"'z' cannot have taken {time!r} µs on 'case'" in chart("two.json").stderr


def test_without_matplotlib(monkeypatch):
    monkeypatch.delitem(sys.modules, "octile.bench.harness.chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs Octile's `chart` extra" in chart("one.json").stderr


def test_a_bar_is_not_labelled_with_a_peer_that_was_absent():
    row = Measurement("case", 1.0, [], {"octile": 10.0, "weak": 20.0}, {}, {"strong": "it is not installed"})
    save("one.json", "one", GroupResult("a", "Long", "µs", [row]))
    assert texts_of("one.json", "-g", "one/a||strong")[:3] == ["Long", "against weak", "2.00×"]
    assert "a was raced without strong: it is not installed" in chart("one.json").stderr
