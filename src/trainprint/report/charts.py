"""Charts as SVG text, small enough to stand inside a page."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from trainprint.core.diff_result import TensorError
from trainprint.core.imports import quick_imports
from trainprint.core.text import printable
from trainprint.store.records import Check, Run

if TYPE_CHECKING:
    from trainprint.report.spread_map import SpreadMap

BLUE, GREY, RED = "#1f5fbf", "#9aa3af", "#c62828"
VERDICT_COLOURS = {
    "match": "#2e8b57",
    "baselined": "#3f7fc1",
    "inconclusive": "#5f6672",
    "unmet": "#8a5a2b",
    "slow": "#e8710a",
    "drift": "#b88a00",
    "nondeterministic": "#8e5bb5",
    "nonfinite": "#b0347a",
    "corrupt": RED,
}
_MAX_POINTS = 120
_ERROR_PANELS = {"activations": ("input", "activation"), "gradients": ("gradient",), "updates": ("weight", "buffer")}
# A gradient that is truly zero has a vast relative tolerance, which would squeeze all others into one line.
_LARGEST_ERROR = 100
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trainprint",
    "text.parse_math": False,
    "font.size": 9,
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
    with _figure(4.9, 2.7) as figure:
        axes = _step_axes(figure, "loss")
        _draw_series(axes, run, baseline, against, "losses")
        if bad_step is not None:
            axes.axvline(bad_step, color=RED, linestyle="--", linewidth=1, label=f"first difference: step {bad_step}")
        _legend_above(axes)
        return _svg(figure)


def step_time_chart_svg(run: Run, baseline: Run | None, against: str = "baseline") -> str:
    with _figure(4.9, 2.7) as figure:
        axes = _step_axes(figure, "step time (ms)")
        _draw_series(axes, run, baseline, against, "step_times_ms")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        _legend_above(axes)
        return _svg(figure)


def spread_chart_svg(spread: "SpreadMap") -> str:
    from matplotlib.colors import LinearSegmentedColormap

    # Any difference at all must stand out from none.
    colours = LinearSegmentedColormap.from_list("spread", ["#f6b9ab", RED]).with_extremes(under="#dfe8e2", bad="white")
    layers, steps = spread.layers, spread.steps
    with _figure(10, 0.9 + 0.17 * len(layers), layout="constrained") as figure:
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
    with _figure(10, 3.8, layout="constrained") as figure:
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


def fleet_chart_svg(checks: Sequence[Check]) -> str:
    """Draw each node's median step time, in the order of the nodes' names."""
    with _figure(10, 2.6, layout="constrained") as figure:
        axes = figure.subplots()
        _scatter_by_verdict(axes, checks, range(len(checks)), "step_time_p50_ms")
        shown = range(0, len(checks), max(1, len(checks) // 6))
        axes.set_xticks(list(shown), [_label(checks[place].node, 20) for place in shown])
        axes.set_ylabel("median step time (ms)")
        return _svg(figure)


def history_chart_svg(checks: Sequence[Check]) -> str:
    """Draw one workload's verdicts over time, each at its throughput."""
    dates: Any = import_module("matplotlib.dates")

    has_throughput = any(check.metrics.get("throughput") for check in checks)
    metric, label = (
        ("throughput", "samples a second") if has_throughput else ("step_time_p50_ms", "median step time (ms)")
    )
    with _figure(10, 2.6, layout="constrained") as figure:
        axes = figure.subplots()
        times = [check.checked for check in checks]
        axes.plot(times, [check.metrics.get(metric) or np.nan for check in checks], color=GREY, linewidth=0.8, zorder=0)
        _scatter_by_verdict(axes, checks, times, metric)
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        axes.set(ylabel=label, xlabel="UTC")
        return _svg(figure)


def _scatter_by_verdict(axes: Any, checks: Sequence[Check], places: Sequence[Any], metric: str) -> None:
    """Draw a point for each check. One without the metric is drawn at zero, so that none is missed."""
    for verdict, colour in VERDICT_COLOURS.items():
        points = [
            (x, check.metrics.get(metric) or 0)
            for x, check in zip(places, checks, strict=True)
            if check.verdict == verdict
        ]
        if points:
            many = len(points) > 500
            axes.scatter(
                *zip(*points, strict=True),
                s=3 if many else 24,
                color=colour,
                label=verdict,
                linewidths=0,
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


def _step_axes(figure: Any, label: str) -> Any:
    from matplotlib.ticker import MaxNLocator

    axes = figure.add_axes((0.13, 0.16, 0.85, 0.72))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel="step", ylabel=label)
    return axes


def _legend_above(axes: Any) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(-0.01, 1), ncols=9, borderaxespad=0.1, columnspacing=1.2)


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
