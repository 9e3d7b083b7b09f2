"""A saved report's picture. Needs matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np

from ..harness.results import Report
from .models import MODELS
from .results import Result, conditions, headline, recency_gain, results, spread, standard_error, twins
from .task import Array

# A log-linear model has its twin's colour, and a solid line where the twin's is dashed.
COLOURS = {
    "linear": "#E69F00",
    "mamba2": "#009E73",
    "wide-mamba2": "#777777",
    "gdn": "#0072B2",
    "kda": "#56B4E9",
    "hybrid": "#CC79A7",
    "softmax": "#D55E00",
}


def _colour(result: Result) -> str:
    return COLOURS[MODELS[result.model].twin_of or result.model]


def _line(axes: Any, result: Result, scores: Array, x: Any = None) -> None:
    """The mean over seeds, in a band of one standard deviation."""
    flat = any(model.twin_of == result.model for model in MODELS.values())
    colour = _colour(result)
    x, mean, deviation = range(scores.shape[1]) if x is None else x, scores.mean(0), spread(scores)
    axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.15, linewidth=0)
    axes.plot(x, mean, "--" if flat else "-", color=colour, marker="o", markersize=3, label=result.label)


def _accuracy(axes: Any, report: Report, found: list[Result], name: str, ticks: list[Any]) -> None:
    for result in found:
        _line(axes, result, 100 * result.scores(name))
    axes.plot(100 * np.array(report["blind"][name], dtype=float), ":", color="black", label="blind guess")
    axes.axhline(100 * report["axes"]["chance"], color="grey", linewidth=0.8, label="chance")
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_ylim(0, 102)


def _legend(figure: Any, axes: Any) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)


def _heat(axes: Any, values: Array, columns: list[Any], rows: list[Any], form: str, **colours: Any) -> Any:
    image = axes.imshow(values, aspect="auto", **colours)
    for (i, j), value in np.ndenumerate(values):
        if not np.isnan(value):
            dark = np.dot(image.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
            style = {"ha": "center", "va": "center", "fontsize": 8, "color": "white" if dark else "black"}
            axes.text(j, i, format(round(value), form), **style)
    axes.set_xticks(range(len(columns)), columns, fontsize=8)
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    return image


def _named(result: Result, found: list[Result]) -> str:
    return result.label + (f", width {result.width}" if len({x.width for x in found}) > 1 else "")


def _sections(figure: Any, report: Report, found: list[Result]) -> None:
    figure.set_size_inches(11, 1.2 + 0.4 * len(found))
    titles, names = conditions(report), [_named(result, found) for result in found]
    panels = figure.subplots(1, len(titles), sharex=True, sharey=True)
    for axes, (control, title) in zip(panels, titles.items(), strict=True):
        for result in results(report, control):
            if (name := _named(result, found)) in names:
                row, scores = names.index(name), headline(report).of(result)
                axes.barh(
                    row,
                    scores.mean(),
                    color=_colour(result),
                    alpha=1 if MODELS[result.model].twin_of else 0.45,
                )
                axes.plot(scores, [row] * len(scores), ".", color="black")
        axes.axvline(100 * report["blind"]["accuracy"], linestyle=":", color="black")
        axes.set(title=title, xlim=(0, 102), ylim=(len(found) - 0.5, -0.5))
    panels[0].set_yticks(range(len(found)), names)
    figure.supxlabel("accuracy, % (a dot for each seed; the dotted line is the blind guess)", fontsize=10)


def _gains(axes: Any, report: Report, found: list[Result]) -> None:
    """A dot for each seed, beside their mean with its standard error."""
    pairs = twins(found)
    for row, pair in enumerate(pairs):
        gain, colour = headline(report).gain(pair), _colour(pair.log)
        axes.plot(gain, [row + 0.15] * len(gain), ".", color=colour)
        axes.errorbar(gain.mean(), row, xerr=standard_error(gain), fmt="s", color=colour, capsize=4)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(pairs)), [_named(pair.flat, found) for pair in pairs])
    axes.set(title="log-linear less flat, seed by seed", xlabel="points", ylim=(len(pairs) - 0.5, -0.5))


def _mqar(figure: Any, report: Report, found: list[Result]) -> None:
    figure.set_size_inches(11, 4.2)
    widths, paired = report["settings"]["widths"], bool(report.get("paired") and twins(found))
    panels = figure.subplots(1, len(widths) + paired, squeeze=False)[0]
    for axes, width in zip(panels, widths, strict=False):
        _accuracy(axes, report, [x for x in found if x.width == width], "accuracy", report["axes"]["pairs"])
        axes.set(title=f"width {width}", xlabel="key-value pairs")
    if paired:
        _gains(panels[-1], report, found)
    panels[0].set_ylabel("accuracy, %")
    _legend(figure, panels[0])


def _needle(figure: Any, report: Report, found: list[Result]) -> None:
    figure.set_size_inches(12, 5.2)
    lengths, trained = report["axes"]["lengths"], report["settings"]["length"]
    ticks = [f"{T // 1024}K" if T % 1024 == 0 else T for T in lengths]
    grid = figure.subplots(2, -(-len(found) // 2), sharey=True, squeeze=False)
    panels = grid.T.flatten()  # twins above each other
    for axes, result in zip(panels, found, strict=False):
        values = 100 * result.scores("by_depth").mean(0).T
        image = _heat(axes, values, ticks, report["axes"]["depths"], "d", cmap="viridis", vmin=0, vmax=100)
        axes.axvline(sum(length <= trained for length in lengths) - 0.5, color="red", linewidth=2)
        axes.set_title(result.label, fontsize=10)
    for axes in panels[len(found) :]:
        axes.remove()
    figure.supxlabel(
        "context length, from half of this up (right of the red line: longer than any in training)",
        fontsize=10,
    )
    figure.supylabel("the needle's depth (0% is the start)", fontsize=10)
    figure.colorbar(
        image, ax=figure.axes, label=f"accuracy, % (chance: {100 * report['axes']['chance']:.1f})"
    )


def _position(figure: Any, report: Report, found: list[Result]) -> None:
    figure.set_size_inches(11, 4.4)
    positions, (loss, saved) = report["axes"]["positions"], figure.subplots(1, 2)
    for result in found:
        bits = result.scores("bits")
        _line(loss, result, bits)
        _line(saved, result, bits[:, 1:2] - bits[:, 1:])
    loss.set_xticks(range(len(positions)), positions, fontsize=8)
    saved.set_xticks(range(len(positions) - 1), positions[1:], fontsize=8)
    loss.set(xlabel="position", ylabel="bits a byte")
    saved.set(xlabel="position", ylabel=f"bits saved against positions {positions[1]}")
    _legend(figure, loss)


def _weights(axes: Any, log: Result, levels: list[int]) -> None:
    """Every seed and layer on its own: a mean would mix the layer that recalls with those that do not."""
    weights = log.scores("weights")[..., levels]
    axes.plot(levels, weights.reshape(-1, len(levels)).T, color=_colour(log))
    axes.set(title=log.label, xticks=levels, ylim=(0, 3))


def _recency(figure: Any, report: Report, found: list[Result]) -> None:
    pairs, distances, levels = twins(found), report["axes"]["distances"], report["axes"]["levels"]
    figure.set_size_inches(11, 10 if pairs else 4.5)
    top, bottom = figure.subfigures(2, 1, height_ratios=(4.5, 5.5)) if pairs else (figure, None)
    recall, queries = top.subplots(), np.array(report["blind"]["queries"])
    nearest = [levels[int(np.argmax(row > 0))] for row in queries]
    ticks = [f"{name}\nlevel ≥ {level}" for name, level in zip(distances, nearest, strict=True)]
    _accuracy(recall, report, found, "by_distance", ticks)
    recall.set(xlabel="tokens back to the fact", ylabel="accuracy, %")
    _legend(top, recall)
    if bottom is None:
        return

    panels = bottom.subplots(2, len(pairs), sharey="row", squeeze=False)
    panels[0, 0].set_ylabel("λ, for each seed and layer")
    panels[1, 0].set_ylabel("tokens back")
    for (weights, gains), (flat, log) in zip(panels.T, pairs, strict=True):
        _weights(weights, log, levels)
        gain = recency_gain(report, flat, log).mean(0)
        _heat(gains, gain, levels, distances, "+d", cmap="RdBu", vmin=-50, vmax=50)
        gains.set_title("points gained over the flat twin", fontsize=10)
        gains.set_xlabel("Fenwick level")


PICTURES = {
    "sections": _sections,
    "mqar": _mqar,
    "needle": _needle,
    "position": _position,
    "recency": _recency,
}


def draw(report: Report, folder: Path) -> Path | None:
    """None if no model has been tested yet."""
    from matplotlib.figure import Figure

    if not (found := results(report)):
        return None
    figure = Figure(layout="constrained")
    PICTURES[report["task"]](figure, report, found)
    if not report.get("paired"):
        figure.suptitle("Unpaired: each model at its own learning rate", fontsize=9, color="grey")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"quality-{report['task']}.png"
    figure.savefig(path, dpi=100)
    return path
