"""Draw ratios to the peers as an SVG bar chart. This is the only module that needs matplotlib."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_INK, _FAINT_INK, _FASTER, _SLOWER, _EDGE = "#1f2328", "#59636e", "#0969da", "#bc4c00", "#d1d9e0"
_INCHES_ACROSS, _INCHES_A_BAR = 5.2, 0.46

# Over matplotlib's defaults, so that no matplotlibrc changes the file.
_STYLE = {
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],  # the widest comes first, since it is the one measured
    "font.size": 10,
    "svg.fonttype": "none",  # text stays text, and does not become outlines
    "svg.hashsalt": "octile",  # ids are random without it
    "text.color": _INK,
    "text.parse_math": False,
}


class Bar(NamedTuple):
    work: str
    peer: str
    ratio: float  # the peer's time over ours


def draw(bars: Sequence[Bar], card: str) -> bytes:
    """Return the chart, which brings its own background so that it reads on a page of any colour."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure = Figure((_INCHES_ACROSS, _INCHES_A_BAR * len(bars)), facecolor="white", edgecolor=_EDGE, linewidth=1)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.set(xlim=(0, 1.15 * max(1, *(bar.ratio for bar in bars))), ylim=(len(bars) - 0.5, -0.5))
        for row, bar in enumerate(bars):
            _draw_bar(axes, row, bar)
        axes.axvline(1, color=_INK, linewidth=1)
        top, bottom = (1, -0.5), (0, len(bars) - 0.5)
        _write(axes, "1× = the peer's speed", top, (0, 5), "center", color=_FAINT_INK, size=8.5)
        _write(axes, "Peer's time over Octile's, so longer is faster. Geometric means.", bottom, (0, -16), size=8.5)
        _write(axes, f"Measured on one {card}.", bottom, (0, -29), size=8.5)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", bbox_inches="tight", pad_inches=0.2, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _draw_bar(axes: Axes, row: int, bar: Bar) -> None:
    axes.barh(row, bar.ratio, height=0.62, color=_FASTER if bar.ratio >= 1 else _SLOWER)
    _write(axes, bar.work, (0, row), (-8, 2), "right")
    _write(axes, f"against {bar.peer}", (0, row), (-8, -9.5), "right", color=_FAINT_INK, size=8.5)
    _write(axes, f"{bar.ratio:.2f}×", (max(bar.ratio, 1), row), (5, -3.5), weight="bold")  # clear of the line


def _write(
    axes: Axes, text: str, at: tuple[float, float], points: tuple[float, float], align: str = "left", **font: Any
) -> None:
    """Write `text` with its baseline so many `points` from the place `at`."""
    axes.annotate(text, at, points, textcoords="offset points", ha=align, annotation_clip=False, **font)
