"""The files of `bench inspect`."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from feddg_bench.errors import InputError
from feddg_bench.reporting import captions, files, notes
from feddg_bench.reporting.page import as_page
from feddg_bench.reporting.plots.inspection import inspection_plots
from feddg_bench.reporting.plots.recipes import MOST_LINES
from feddg_bench.reporting.tables.scores import mean_cell, name_cell
from feddg_bench.reporting.tables.table import Cell, Table, cells
from feddg_bench.results.inspection import Inspected, accuracy, calibration_error, predictions_frame
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.system.files import file_stem
from feddg_bench.system.outputs import write_outputs

_MOST_TARGETS = 12


def require_drawable(tables: Sequence[Results]) -> None:
    for table in tables:
        if len(table.rows) > MOST_LINES or len(table.targets) > _MOST_TARGETS:
            raise InputError(
                f"That is {len(table.rows)} recipes on {len(table.targets)} targets, and the pictures take"
                f" at most {MOST_LINES} and {_MOST_TARGETS}. Choose with --methods, --where and --targets."
            )


def write_inspection(found: Mapping[Results, Sequence[Inspected]], out: Path) -> list[Table]:
    """Write the predictions, arrays, pictures and page. Return the tables."""
    tables = [_summary(table, runs) for table, runs in found.items()]
    plots = [
        plot
        for table, runs in found.items()
        for target, by_row in _by_target(table, runs)
        for plot in inspection_plots(table, target, by_row)
    ]
    pictures, every = files.drawn(plots, out), [run for runs in found.values() for run in runs]
    contents = files.report_files("inspection", tables, pictures, as_page(tables, pictures))
    contents["predictions.csv"] = files.frame_csv(predictions_frame(every)).encode()
    index = [(run.run, run.row.spec.data.name, run.row.label, run.seed, _arrays_file(run)) for run in every]
    named = pd.DataFrame(index, columns=["run", "dataset", "recipe", "seed", "arrays"])
    contents["inspected.csv"] = files.frame_csv(named).encode()
    write_outputs(out, contents | {_arrays_file(run): _arrays(run) for run in every})
    return tables


def _by_target(table: Results, runs: Sequence[Inspected]) -> Iterator[tuple[str, dict[Row, list[Inspected]]]]:
    for target in table.targets:
        having = sorted((run for run in runs if run.is_of(target).any()), key=lambda run: run.seed)
        if by_row := {row: own for row in table.rows if (own := [run for run in having if run.row is row])}:
            yield target, by_row


def _summary(table: Results, runs: Sequence[Inspected]) -> Table:
    body: list[list[Cell]] = []
    for target, by_row in _by_target(table, runs):
        for row, own in by_row.items():
            images = [run.images[run.is_of(target)] for run in own]
            scores = [
                mean_cell(list(map(measure, images)), len(own)) for measure in (accuracy, calibration_error)
            ]
            body.append([name_cell(row), Cell(target), *scores, *cells(len(own), _commonest_mistake(images))])
    return Table(
        f"{table.name}-inspection",
        captions.sentences(
            f"Accuracy (%) and expected calibration error on the held-out domains of"
            f" {captions.data_title(table.data)}, as the mean ± sample SD over the runs.",
            captions.selection_text(table),
            captions.protocol_text(table),
        ),
        ["Method", "Target", "Accuracy", "ECE", "Runs", "Commonest mistake"],
        body,
        "llrrrl",
        notes=notes.row_notes(table),
        heading=f"Predictions: {captions.short_name(table)}",
    )


def _commonest_mistake(images: Sequence[pd.DataFrame]) -> str:
    wrong = pd.concat(images).query("label != predicted").groupby(["label", "predicted"]).size()
    if wrong.empty:
        return "none"
    label, predicted = wrong.idxmax()
    return f"{label} as {predicted}, {100 * wrong.max() / wrong.sum():.0f}% of all mistakes"


def _arrays_file(run: Inspected) -> str:
    stage = run.row.stage
    return (
        f"arrays/{run.run.partition('+')[0]}{f'-{file_stem(stage.name)}-{stage.id[:6]}' if stage else ''}.npz"
    )


def _arrays(run: Inspected) -> bytes:
    content, classes = io.BytesIO(), np.array(run.row.spec.data.classes)
    if run.features is None:
        np.savez(content, classes=classes, logits=run.logits)
    else:
        np.savez(content, classes=classes, logits=run.logits, features=run.features)
    return content.getvalue()
