"""Charts as SVG text, small enough to stand inside a page."""

import io
import logging
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from trainprint.core.diff_result import TensorError
from trainprint.core.imports import quick_imports
from trainprint.core.text import printable
from trainprint.store.records import Check, Run

if TYPE_CHECKING:
    from trainprint.report.spread_map import SpreadMap

BLUE, GREY, RED = "#1f5fbf", "#9aa3af", "#c62828"
VERDICT_COLOURS = {
    "match": "#22703f",
    "baselined": "#2f6aa8",
    "inconclusive": "#5f6672",
    "unmet": "#8a5a2b",
    "slow": "#b45309",
    "drift": "#8a6a00",
    "nondeterministic": "#7d4aa6",
    "nonfinite": "#b0347a",
    "corrupt": RED,
}
# Each verdict has a shape of its own too, for readers who cannot tell red from green.
_MARKERS = dict(zip(VERDICT_COLOURS, "oshpvD^PX", strict=True))
# In inches. A narrow chart is drawn at about its own size on a phone, so its labels stay legible.
_NARROW, _WIDE, _HEIGHT = 4.6, 10, 2.8
_MIN_MARGIN_DAYS = 1 / 8
_MAX_POINTS = 120
_DRAWING = threading.Lock()
_ERROR_PANELS = {"activations": ("input", "activation"), "gradients": ("gradient",), "updates": ("weight", "buffer")}
# A gradient that is truly zero has a vast relative tolerance, which would squeeze all others into one line.
_LARGEST_ERROR = 100
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trainprint",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": "#444b55",
    "xtick.color": "#444b55",
    "ytick.color": "#444b55",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


def load() -> None:
    """Import matplotlib without its notice that it is building a font cache."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    with quick_imports():
        import matplotlib.backends.backend_svg
        import matplotlib.figure  # noqa: F401


def loss_chart_svg(run: Run, baseline: Run | None, bad_step: int | None, against: str = "baseline") -> str:
    with _figure(_NARROW, _HEIGHT) as figure:
        axes = _step_axes(figure, "loss")
        _draw_series(axes, run, baseline, against, "losses")
        if bad_step is not None:
            axes.axvline(bad_step, color=RED, linestyle="--", linewidth=1, label=f"first difference: step {bad_step}")
        _legend_above(axes)
        return _svg(figure)


def step_time_chart_svg(run: Run, baseline: Run | None, against: str = "baseline") -> str:
    with _figure(_NARROW, _HEIGHT) as figure:
        axes = _step_axes(figure, "step time (ms)")
        _draw_series(axes, run, baseline, against, "step_times_ms")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        _legend_above(axes)
        return _svg(figure)


def spread_chart_svg(spread: "SpreadMap") -> str:
    from matplotlib.colors import LinearSegmentedColormap

    # Any difference at all must stand out from none.
    colours = LinearSegmentedColormap.from_list("spread", ["#ee9382", "#b71c1c"]).with_extremes(
        under="#e4e7eb", bad="white"
    )
    layers, steps = spread.layers, spread.steps
    with _figure(_WIDE, 0.9 + 0.18 * len(layers), layout="constrained") as figure:
        panels = figure.subplots(1, len(spread.panels), sharey=True, squeeze=False)[0]
        for axes, (title, shares) in zip(panels, spread.panels.items(), strict=True):
            edges = {"edgecolors": "white", "linewidth": 0.5} if shares.size <= 400 else {"rasterized": True}
            axes.pcolormesh(
                np.arange(len(steps) + 1), np.arange(len(layers) + 1), shares, cmap=colours, vmin=1e-9, vmax=1, **edges
            )
            shown = range(0, len(steps), max(1, len(steps) // 5))
            axes.set_xticks([place + 0.5 for place in shown], [str(steps[place]) for place in shown])
            axes.set(title=title, xlabel="step", frame_on=False)
            if title == spread.origin[0]:
                axes.plot(spread.origin[2] + 0.5, spread.origin[1] + 0.5, "o", color="black", mec="white", markersize=7)
        panels[0].set_yticks(np.arange(len(layers)) + 0.5, [_label(layer) for layer in layers])
        panels[0].invert_yaxis()
        return _svg(figure)


def error_chart_svg(tensors: Sequence[TensorError]) -> str:
    """Draw each tensor's error against its tolerance, with a panel for each kind."""
    kinds = {title: [each for each in tensors if each.kind in own] for title, own in _ERROR_PANELS.items()}
    panels = {title: rows for title, rows in kinds.items() if rows}
    sizes = np.array([size for each in tensors for size in (each.error, each.tolerance)], float)
    sizes = sizes[(sizes > 0) & (sizes < _LARGEST_ERROR)]
    lowest, highest = sizes.min(initial=1e-3) / 10, sizes.max(initial=1e-3) * 10
    with _figure(_WIDE, 3.8, layout="constrained") as figure:
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rows) in zip(row, panels.items(), strict=True):
            errors, tolerances = np.array([(each.error, each.tolerance) for each in rows], float).T
            places, is_over = np.arange(len(rows)), errors > tolerances
            errors, tolerances = (np.clip(each, lowest, highest) for each in (errors, tolerances))
            edges = np.arange(len(rows) + 1) - 0.5
            axes.stairs(tolerances, edges, baseline=None, color=GREY, linewidth=1.5, label="tolerance")
            axes.scatter(places[~is_over], errors[~is_over], s=9, color=BLUE, clip_on=False, label="within")
            axes.scatter(places[is_over], errors[is_over], s=18, color=RED, marker="x", clip_on=False, label="beyond")
            shown = places[:: max(1, len(rows) // 12)]
            axes.set_xticks(shown, [_label(rows[place].tensor, 24) for place in shown], rotation=90)
            axes.set(title=title, yscale="log", ylim=(lowest, highest))
            axes.yaxis.set_major_formatter("{x:.0e}")
            axes.minorticks_off()
        row[0].set_ylabel("relative error")
        figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper left", ncols=3)
        return _svg(figure)


def side_by_side(
    draw: Callable[[Sequence[Check], float], str], groups: Mapping[str, Sequence[Check]]
) -> dict[str, list[Markup]]:
    """Draw a small chart for each group. A group on its own is also drawn wide, for screens that have the room."""
    widths = (_NARROW, _WIDE) if len(groups) == 1 else (_NARROW,)
    return {name: [Markup(draw(checks, width)) for width in widths] for name, checks in groups.items()}


def fleet_chart_svg(checks: Sequence[Check], width: float = _WIDE) -> str:
    """Draw each node's median step time, in the order of the nodes' names."""
    with _figure(width, _HEIGHT) as figure:
        axes = _axes(figure)
        _scatter_by_verdict(axes, checks, range(len(checks)), "step_time_p50_ms")
        labels = int(width // 2)
        shown = sorted({len(checks) * (2 * label + 1) // (2 * labels) for label in range(labels)})
        axes.set_xticks(shown, [_label(checks[place].node, 20) for place in shown])
        axes.set(xlabel="node", ylabel="median step time (ms)", xlim=(-0.5, len(checks) - 0.5))
        return _svg(figure)


def history_chart_svg(checks: Sequence[Check], width: float = _WIDE) -> str:
    """Draw one workload's verdicts over time, each at its throughput."""
    dates: Any = import_module("matplotlib.dates")

    has_throughput = any(check.metrics.get("throughput") for check in checks)
    metric, label = (
        ("throughput", "samples a second") if has_throughput else ("step_time_p50_ms", "median step time (ms)")
    )
    with _figure(width, _HEIGHT) as figure:
        axes = _axes(figure)
        times = dates.date2num([check.checked for check in checks])
        _scatter_by_verdict(axes, checks, times, metric)
        # Left to itself, the library spreads a single verdict over four years.
        margin = max(np.ptp(times) / 25, _MIN_MARGIN_DAYS)
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=int(width * 1.2)))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        axes.set(ylabel=label, xlabel="UTC", xlim=(times.min() - margin, times.max() + margin))
        return _svg(figure)


def _scatter_by_verdict(axes: Any, checks: Sequence[Check], places: Iterable[float], metric: str) -> None:
    """Draw a point for each check. One without the metric is drawn at zero, so that none is missed."""
    found = defaultdict(list)
    for place, check in zip(places, checks, strict=True):
        found[check.verdict.value].append((place, check.metrics.get(metric) or 0))
    for verdict in filter(found.get, VERDICT_COLOURS):
        many = len(found[verdict]) > 500
        axes.plot(
            *np.array(found[verdict], float).T,
            _MARKERS[verdict],
            markersize=2 if many else 4 if verdict == "match" else 7,
            markeredgewidth=0,
            color=VERDICT_COLOURS[verdict],
            label=verdict,
            rasterized=many,
            clip_on=False,
        )
    axes.set_ylim(0, max(axes.get_ylim()[1] * 1.1, 1e-9))
    _legend_above(axes)


def _draw_series(axes: Any, run: Run, baseline: Run | None, against: str, field: str) -> None:
    for each, label, colour, width in ((baseline, against, GREY, 3.5), (run, "this run", BLUE, 1.3)):
        if each is not None and len(values := np.array(getattr(each, field), dtype=float)):
            kept = np.unique(np.linspace(0, len(values) - 1, _MAX_POINTS).round().astype(int))
            marker = "o" if len(values) == 1 else None
            axes.plot(kept + each.first_step, values[kept], color=colour, linewidth=width, label=label, marker=marker)


def _axes(figure: Any) -> Any:
    """Leave fixed margins for the labels. Measuring them would double the time that a chart takes."""
    from matplotlib.ticker import MaxNLocator

    left = 0.8 / figure.get_figwidth()
    axes = figure.add_axes((left, 0.16, 0.97 - left, 0.69))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    return axes


def _step_axes(figure: Any, label: str) -> Any:
    from matplotlib.ticker import MaxNLocator

    axes = _axes(figure)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set(xlabel="step", ylabel=label)
    return axes


def _legend_above(axes: Any) -> None:
    if labels := axes.get_legend_handles_labels()[1]:
        spacing = {"borderaxespad": 0, "columnspacing": 0.8, "handlelength": 1, "handletextpad": 0.4, "labelspacing": 0}
        columns = len(labels) if axes.figure.get_figwidth() == _WIDE else max(3, (len(labels) + 1) // 2)
        axes.figure.legend(loc="upper left", ncols=columns, **spacing)


def _label(text: str, most: int = 44) -> str:
    text = printable(text)
    return text if len(text) <= most else f"...{text[3 - most :]}"


@contextmanager
def _figure(width: float, height: float, **options: Any) -> Iterator[Any]:
    load()
    import matplotlib
    from matplotlib.figure import Figure

    # The browser draws the text, so a glyph that the library's own font lacks is no loss.
    with (
        # The library's settings are global, and a server draws in several threads.
        _DRAWING,
        matplotlib.rc_context(matplotlib.rcParamsDefault | _STYLE | {"backend": "svg"}),
        warnings.catch_warnings(action="ignore"),
    ):
        yield Figure(figsize=(width, height), **options)


def _svg(figure: Any) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", dpi=160, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = file.getvalue()
    return re.sub(r"<[^>]+>|(?<=>)\s+(?=<)", _tidied, svg[svg.index("<svg") :])


def _tidied(found: re.Match[str]) -> str:
    """Shrink the SVG to about half. Only tags change, never the text between them."""
    tag = re.sub(r"(\.\d\d)\d+", r"\1", found[0]) if not found[0].startswith("<image") else found[0]
    tag = re.sub(r"^<g id=\"\w+\"", "<g", " ".join(tag.split()))
    tag = re.sub(r"'DejaVu Sans'[^;\"]*", "system-ui,sans-serif", tag)
    return re.sub(r' transform="rotate\(-0 [^)]*\)"', "", tag)
