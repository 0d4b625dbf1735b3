"""The report's plots. Each is an SVG file of its own, small enough for a phone, and holds none of the user's text."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import combinations
from typing import NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from megatron_ernie.analysis.report.history import History
from megatron_ernie.analysis.report.study import Member
from megatron_ernie.analysis.routing import Routing
from megatron_ernie.sequence.shapes import MODALITIES

COLORS = {
    "text": "#0072b2",
    "image": "#d55e00",
    "video": "#009e73",
    "audio": "#a64d9c",
    "image understanding": "#e69f00",
    "image generation": "#d55e00",
    "video understanding": "#56b4e9",
    "video generation": "#009e73",
}
INK, GREY = "#1f2933", "#7b8794"
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    "font.size": 9,
    "legend.fontsize": 8,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "grid.color": "#e4e7eb",
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "axes.formatter.useoffset": False,
}
SPEEDS = {
    "tokens_per_s": "Tokens a second",
    "mfu": "Model FLOPs utilisation",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
}
REWARDS = {"reward": "Mean reward", "valid/accuracy": "Validation accuracy", "entropy": "Entropy of the responses"}


class Plot(NamedTuple):
    title: str
    svg: bytes


def styled() -> AbstractContextManager[None]:
    """For around all drawing. It also keeps out the user's matplotlibrc, which may ask for LaTeX."""
    return style.context(["default", STYLE])


def loss_plots(history: History) -> Iterator[Plot]:
    for name in MODALITIES:
        axes, valid = _axes("step", "nats"), history.curves.get(f"valid/loss/{name}")
        if f"loss/{name}" in history.curves:
            _draw_curve(axes, history, f"loss/{name}", COLORS[name], "training")
        if valid:
            marker = "o" if len(valid.steps) <= 40 else ""
            axes.plot(*valid.thinned()[0], marker=marker, color=INK, linewidth=0.9, label="validation")
        if axes.lines:
            _mark_events(axes, history, with_switches=name in ("image", "video"))
            axes.legend()
            yield _finish(f"{name.capitalize()} loss", axes)


def metric_plots(history: History, titles: Mapping[str, str]) -> Iterator[Plot]:
    for name in (name for name in titles if name in history.curves):
        axes = _axes("step", "")
        _draw_curve(axes, history, name, COLORS["text"])
        _mark_events(axes, history, with_switches=False)
        axes.set_ylim(bottom=min(0, history.curves[name].values.min()))
        axes.yaxis.set_major_formatter({"mfu": PercentFormatter(1), "tokens_per_s": _short()}.get(name, "{x:g}"))
        yield _finish(titles[name], axes)


def size_plot(title: str, members: Sequence[Member]) -> Plot:
    """The last member is the whole model."""
    same_size = members[0].parameters == members[-1].parameters
    sizes = [each.active if same_size else each.parameters for each in members]
    axes = _axes("active parameters" if same_size else "parameters", "loss above the whole model's")
    for name, whole in members[-1].losses.items():
        rises = [each.losses[name] / whole - 1 if whole else np.nan for each in members]
        axes.plot(sizes, rises, "o-", color=COLORS[name], label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return _finish(title, axes)


def routing_plots(routing: Routing, first_layer: int) -> Iterator[Plot]:
    """`first_layer` is the number of the first MoE layer."""
    _, layers, experts = routing.counts.shape
    # One scale for all groups, which a few favourite experts do not wash out.
    use, edges = routing.use * experts, (first_layer - 0.5, first_layer + layers - 0.5)
    for group, own in zip(routing.groups, use, strict=True):
        axes = _axes("layer", "expert")
        _heat(axes, own.T, edges, "times an even share", max(2, float(np.quantile(use, 0.99))))
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        yield _finish(f"Use of the experts: {group}", axes)

    axes = _axes("layer", "entropy / log E")
    for group, entropy in zip(routing.groups, routing.entropy, strict=True):
        axes.plot(first_layer + np.arange(layers), entropy, "o-", color=COLORS[group], label=group)
    axes.set_ylim(0, 1.03)
    axes.legend(handlelength=1.2, labelspacing=0.2, fontsize=7)
    yield _finish("Entropy of use", axes)

    if pairs := list(combinations(range(len(routing.groups)), 2)):
        axes, overlap = _axes("layer", ""), routing.overlap
        _heat(axes, np.stack([overlap[pair] for pair in pairs]), edges, "IoU", 1)
        names = [group.replace("understanding", "in").replace("generation", "out") for group in routing.groups]
        axes.set_yticks(range(len(pairs)), [f"{names[one]} · {names[other]}" for one, other in pairs], fontsize=7)
        yield _finish("Overlap of the most used experts", axes)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((3.5, 2.7), layout="tight").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.xaxis.set(major_locator=MaxNLocator(4, integer=True, min_n_ticks=1), major_formatter=_short())
    axes.grid(axis="y")
    return axes


def _short() -> EngFormatter:
    return EngFormatter(sep="")


def _draw_curve(axes: Axes, history: History, name: str, color: str, label: str = "") -> None:
    means, least, greatest = history.curves[name].thinned()
    axes.fill_between(means.steps, least, greatest, color=color, alpha=0.18, linewidth=0)
    axes.plot(*means, color=color, label=label, marker="." * (len(means.steps) == 1))


def _mark_events(axes: Axes, history: History, with_switches: bool) -> None:
    for number, step in enumerate(history.stage_starts):
        axes.axvline(step - 0.5, color=GREY, linestyle="--", linewidth=0.9, label="" if number else "new stage")
    for number, span in enumerate(history.switches if with_switches else ()):
        axes.axvspan(*span, color="#fbeec1", zorder=0, label="" if number else "tokenizer switch")


def _heat(axes: Axes, values: np.ndarray, edges: tuple[float, float], unit: str, most: float) -> None:
    """`values` is [rows, layers], and the layers lie between `edges`."""
    extent = *edges, len(values) - 0.5, -0.5
    image = axes.imshow(values, "Blues", vmin=0, vmax=most, extent=extent, aspect="auto", interpolation="nearest")
    axes.grid(False)
    axes.figure.colorbar(image, label=unit, extend="max" if values.max() > most else "neither")


def _finish(title: str, axes: Axes) -> Plot:
    output = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(output, format="svg", dpi=200, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Plot(title, output.getvalue())
