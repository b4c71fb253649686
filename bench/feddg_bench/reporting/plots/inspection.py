"""The pictures of `bench inspect`. Each has one target, and sets the recipes side by side."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feddg_bench.data.images import decode
from feddg_bench.reporting.plots.figure import (
    COLOURS,
    WIDTH,
    Plot,
    add_legend,
    listing,
    make_plot,
    new_figure,
    wrapped,
)
from feddg_bench.reporting.plots.recipes import labels, styles
from feddg_bench.results.inspection import BINS, Inspected, accuracy, calibration_error, reliability
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_stem

_MOST_NAMED_CLASSES, _MOST_CLIENTS, _MOST_POINTS = 12, 20, 1000
_SHEET_COLUMNS, _SHEET_LINES = 6, 3
_MARKERS = "o^s"

Runs = Sequence[Inspected]


def inspection_plots(table: Results, target: str, by_row: Mapping[Row, Runs]) -> Iterator[Plot]:
    """Draw a target's pictures. A row's runs come in the order of their seeds."""

    def plot(
        name: str, lines_of: Callable[[Runs], pd.DataFrame], draw: Callable[..., Figure], text: str
    ) -> list[Plot]:
        frames = {row: lines for row, runs in by_row.items() if len(lines := lines_of(runs))}
        if not frames:
            return []
        named = [lines.assign(recipe=row.label, title=row.title) for row, lines in frames.items()]
        frame = pd.concat(named, ignore_index=True)
        stem = f"{table.name}-{file_stem(target) or table.targets.index(target)}-{name}"
        return [make_plot(stem, draw, frame, f"With {target} held out: {text}", table, list(frames))]

    files = {
        path: file for runs in by_row.values() for path, file in runs[0].images[["path", "file"]].to_numpy()
    }
    yield from plot(
        "confusion",
        partial(_confusion, target),
        partial(_draw_confusion, table.data.classes),
        "the share (%) of each true class that is predicted as each class, over all seeds.",
    )
    yield from plot(
        "mistakes",
        partial(_mistakes, target),
        partial(_draw_mistakes, files),
        "the most confidently wrong images of the first seed, each with its label and then the prediction.",
    )
    yield from plot(
        "reliability",
        partial(_reliability, target),
        _draw_reliability,
        f"accuracy against confidence in {BINS} bins, over all seeds. A point's area follows its images."
        " ECE is the expected calibration error in points, as the mean over the runs.",
    )
    yield from plot(
        "tsne",
        partial(_embedding, target),
        _draw_embedding,
        f"t-SNE of the features of up to {_MOST_POINTS:,} source validation and target images, from the first"
        " seed. Distances between its clusters mean little.",
    )
    yield from plot(
        "clients",
        partial(_clients, target),
        _draw_clients,
        "the accuracy on each client's validation images and on the target, as the mean ± SD over seeds.",
    )
    yield from plot(
        "flatness",
        _flatness,
        _draw_flatness,
        "the rise in the training loss of the first seed as each filter moves in a random direction, by a"
        " share of its norm. Bands are ± one SD over the directions. A lower curve is flatter.",
    )


def _on_target(target: str, runs: Runs) -> pd.DataFrame:
    return pd.concat([run.images[run.is_of(target)] for run in runs], ignore_index=True)


def _panels(count: int, across: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(across, count)
    figure = new_figure(height * (down := math.ceil(count / across)))
    axes = list(figure.subplots(down, across, squeeze=False).flat)
    for spare in axes[count:]:
        spare.set_visible(False)
    return figure, axes[:count]


def _confusion(target: str, runs: Runs) -> pd.DataFrame:
    counts = _on_target(target, runs).groupby(["label", "predicted"]).size().rename("images").reset_index()
    return counts.assign(share=100 * counts.images / counts.groupby("label").images.transform("sum"))


def _draw_confusion(classes: Sequence[str], frame: pd.DataFrame) -> Figure:
    named, titles = len(classes) <= _MOST_NAMED_CLASSES, labels(frame)
    figure, axes = _panels(len(titles), 2, 2.9 if len(titles) == 1 else 2.0)
    size = 7 if len(titles) == 1 else 6
    for place, (axis, (recipe, title)) in enumerate(zip(axes, titles.items(), strict=True)):
        shares = frame[frame.recipe == recipe].pivot(index="label", columns="predicted", values="share")
        shares = shares.reindex(index=classes, columns=classes).fillna(0).to_numpy()
        axis.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        axis.set(xlabel="Predicted", ylabel="" if place % 2 else "True class")
        axis.set_title(wrapped(title, 24), fontsize=8)
        if not named:
            continue
        names = [name[:14] for name in classes]
        axis.set_xticks(range(len(names)), names, rotation=90, fontsize=7)
        axis.set_yticks(range(len(names)), [""] * len(names) if place % 2 else names, fontsize=7)
        for (y, x), share in np.ndenumerate(shares):
            if share >= 0.5:
                colour = "white" if share > 55 else "black"
                axis.text(x, y, f"{share:.0f}", ha="center", va="center", fontsize=size, color=colour)
    return figure


def _mistakes(target: str, runs: Runs) -> pd.DataFrame:
    wrong = _on_target(target, runs[:1]).query("label != predicted")
    surest = wrong.nlargest(_SHEET_COLUMNS * _SHEET_LINES, "confidence")
    return surest[["path", "label", "predicted", "confidence"]].assign(all_wrong=len(wrong))


def _draw_mistakes(files: Mapping[str, str], frame: pd.DataFrame) -> Figure:
    titles, side = labels(frame), WIDTH / _SHEET_COLUMNS
    lines = _SHEET_LINES if len(titles) <= 2 else 1
    figure = new_figure(len(titles) * (0.22 + lines * (side + 0.26)))
    for part, (recipe, title) in zip(
        figure.subfigures(len(titles), squeeze=False).flat, titles.items(), strict=True
    ):
        own = frame[frame.recipe == recipe][: lines * _SHEET_COLUMNS]
        part.suptitle(f"{title}: {len(own)} of {own.all_wrong.iloc[0]:,} wrong images", fontsize=8)
        axes = part.subplots(lines, _SHEET_COLUMNS, squeeze=False).flatten()
        for axis in axes:
            axis.set_axis_off()
        for axis, image in zip(axes, own.itertuples(), strict=False):
            axis.imshow(decode(Path(files[image.path]).read_bytes(), 112)[0])
            axis.set_title(f"{image.label[:10]}\n→ {image.predicted[:8]}", fontsize=6, pad=2)
    return figure


def _reliability(target: str, runs: Runs) -> pd.DataFrame:
    error = np.mean([calibration_error(run.images[run.is_of(target)]) for run in runs])
    return reliability(_on_target(target, runs)).reset_index().assign(calibration_error=error)


def _draw_reliability(frame: pd.DataFrame) -> Figure:
    figure, looks = new_figure(2.3), styles(frame)
    axis = figure.subplots()
    axis.plot([0, 100], [0, 100], color="#BBBBBB", lw=0.8)
    for recipe, bins in frame.groupby("recipe", sort=False):
        look = looks[recipe]
        look["label"] += f", ECE {bins.calibration_error.iloc[0]:.1f}"
        axis.plot(bins.confidence, bins.accuracy, **look, markersize=2, lw=0.8)
        areas = 150 * bins.images / bins.images.sum()
        axis.scatter(
            bins.confidence, bins.accuracy, areas, look["color"], marker=look["marker"], alpha=0.4, lw=0
        )
    axis.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 104), ylim=(-3, 105))
    add_legend(figure, [look["label"] for look in looks.values()])
    return figure


def _embedding(target: str, runs: Runs) -> pd.DataFrame:
    from sklearn.manifold import TSNE

    first = runs[0]
    images = first.images[(first.images.role == "val") | first.is_of(target)]
    if first.features is None or len(images) < 5:
        return pd.DataFrame()
    each = max(1, _MOST_POINTS // images.domain.nunique())
    images = images.sample(frac=1, random_state=0).groupby("domain").head(each)[:_MOST_POINTS]
    reducer = TSNE(perplexity=min(30, (len(images) - 1) / 3), init="random", random_state=0)
    x, y = reducer.fit_transform(first.features[images.index]).T
    return images[["path", "domain", "role", "label"]].assign(x=x, y=y)


def _draw_embedding(frame: pd.DataFrame) -> Figure:
    titles = labels(frame)
    figure = new_figure(0.85 + 1.45 * len(titles))
    grid = figure.subplots(len(titles), 2, squeeze=False)
    groups = {
        "By domain": frame.domain.where(frame.role == "val", frame.domain + " (target)"),
        "By class": frame.label,
    }
    for axes, (heading, group) in zip(grid.T, groups.items(), strict=True):
        names = sorted(group.unique(), key=lambda name: (not name.endswith("(target)"), name))
        for axis, (recipe, title) in zip(axes, titles.items(), strict=True):
            for place, name in enumerate(names):
                own = frame[(frame.recipe == recipe) & (group == name)]
                marker = _MARKERS[place // len(COLOURS) % len(_MARKERS)]
                axis.scatter(
                    own.x, own.y, 2.5, COLOURS[place % len(COLOURS)], marker=marker, label=name[:22], lw=0
                )
            axis.set(xticks=[], yticks=[], ylabel=wrapped(title, 22) if axis in grid[:, 0] else "")
            axis.spines[:].set(visible=True, color="#BBBBBB")
        axes[0].set_title(heading, fontsize=8)
        if len(names) <= _MOST_NAMED_CLASSES:
            axes[-1].legend(
                loc="upper center",
                bbox_to_anchor=(0.5, 0),
                ncols=1 if len(names) <= 4 else 2,
                fontsize=7,
                markerscale=3,
                columnspacing=0.2,
                handletextpad=0,
                labelspacing=0.2,
            )
    return figure


def _clients(target: str, runs: Runs) -> pd.DataFrame:
    scores = [
        (client, accuracy(images))
        for run in runs
        for client, images in [
            *run.images[run.images.role == "val"].groupby("client", sort=False),
            (f"{target} (target)", run.images[run.is_of(target)]),
        ]
    ]
    by_client = pd.DataFrame(scores, columns=["client", "accuracy"]).groupby("client", sort=False).accuracy
    return by_client.agg(mean="mean", sd="std").reset_index()


def _draw_clients(frame: pd.DataFrame) -> Figure:
    looks, clients = styles(frame), list(frame.client.unique())
    clients.sort(key=lambda name: name.endswith("(target)"))
    is_cut = len(clients) > _MOST_CLIENTS
    if is_cut:
        clients = [
            *frame.groupby("client")["mean"].mean()[clients[:-1]].nsmallest(_MOST_CLIENTS - 1).index,
            clients[-1],
        ]
    figure, places = listing([wrapped(name, 20) for name in clients], 0.35 * len(looks), 1)
    (axis,) = figure.axes
    for number, (recipe, own) in enumerate(frame.groupby("recipe", sort=False)):
        own, look = own.set_index("client").reindex(clients), looks[recipe]
        look["linestyle"] = ""
        heights = places + 0.4 * (number - (len(looks) - 1) / 2)
        axis.errorbar(own["mean"], heights, xerr=own.sd.fillna(0), fmt="none", color=look["color"], lw=0.7)
        axis.plot(own["mean"], heights, **look)
    axis.grid(axis="x", color="#EEEEEE")
    axis.set_xlabel("Accuracy (%)" + (f"\nof the {_MOST_CLIENTS - 1} worst clients" if is_cut else ""))
    add_legend(figure, [look["label"] for look in looks.values()])
    return figure


def _flatness(runs: Runs) -> pd.DataFrame:
    measured = next((run.flatness for run in runs if run.flatness is not None), None)
    if measured is None:
        return pd.DataFrame()
    return measured.groupby("radius").rise.agg(mean="mean", sd="std").reset_index()


def _draw_flatness(frame: pd.DataFrame) -> Figure:
    figure, looks = new_figure(1.9), styles(frame)
    axis = figure.subplots()
    for recipe, curve in frame.groupby("recipe", sort=False):
        axis.plot(curve.radius, curve["mean"], **looks[recipe])
        low, high = curve["mean"] - curve.sd, curve["mean"] + curve.sd
        axis.fill_between(curve.radius, low, high, color=looks[recipe]["color"], alpha=0.12, lw=0)
    axis.set(xlabel="Radius, as a share of each filter's norm", ylabel="Rise in training loss")
    add_legend(figure, [look["label"] for look in looks.values()])
    return figure
