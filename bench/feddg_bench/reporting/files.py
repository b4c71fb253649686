"""Tables and plots in each format, as one text or as the files of a folder."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic_core import to_json

from feddg_bench.errors import first_few
from feddg_bench.reporting.tables import latex, render
from feddg_bench.reporting.tables.table import Table
from feddg_bench.results.frames import histories
from feddg_bench.results.results import Results

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Picture, Plot

log = logging.getLogger(__name__)

_LINES_AT_A_TIME = 5000


def frame_csv(frame: pd.DataFrame) -> str:
    return render.csv_text([frame.columns, *frame.itertuples(index=False)])


def history_csv(results: Results, partial: bool) -> Iterator[str]:
    """Give the history as CSV, piece by piece. It may have millions of lines, so names are quoted once."""
    columns, rows = histories(results, partial)
    yield render.csv_text([columns])
    for runs, rounds in rows:
        names = {column: np.array([_quoted(run[column]) for run in runs], object) for column in runs[0]}
        for start in range(0, len(rounds), _LINES_AT_A_TIME):
            piece = rounds[start : start + _LINES_AT_A_TIME]
            texts = [names[name][piece.run] if name in names else _texts(piece, name) for name in columns]
            yield "\n".join(map(",".join, zip(*texts, strict=True))) + "\n"


@lru_cache(maxsize=4096, typed=True)
def _quoted(value: object) -> str:
    return render.csv_text([[value, ""]]).removesuffix(",\n")


def _texts(rounds: pd.DataFrame, column: str) -> list[str]:
    if column not in rounds:
        return [""] * len(rounds)
    if column == "client":
        return rounds.client.map(_quoted).tolist()
    # JSON writes numbers at full precision, many times faster than `repr`.
    return to_json(rounds[column].tolist()).decode()[1:-1].replace("NaN", "").split(",")


def tables_text(tables: Sequence[Table], format: str, colour: bool = False) -> str:
    """Write tables as `text`, `latex` or `markdown`."""
    if format == "text":
        return "\n".join(render.as_text(table, colour) for table in tables)
    return "\n".join(map(latex.as_latex if format == "latex" else render.as_markdown, tables))


def drawn(plots: "Sequence[Plot]", folder: Path | None = None) -> "list[tuple[Plot, Picture]]":
    """Draw the plots that a report's folder doesn't hold as they are now."""
    found = [(plot, plot.picture(folder and folder / f"plots/{plot.name}.png")) for plot in plots]
    if texts := sorted({f"'{text}'" for _, picture in found for text in picture.undrawable}):
        log.warning(
            f"No installed font has all the characters of {first_few(texts)}, so the plots show boxes for"
            " them. Install a font that has them and delete matplotlib's font cache, or use other names."
        )
    return found


def report_files(
    stem: str, tables: Sequence[Table], plots: "Sequence[tuple[Plot, Picture]]", page: str
) -> dict[str, bytes]:
    """Make the files that hold everything, under `stem`, and one for each table and plot in folders below."""
    texts = {
        f"{stem}.html": page,
        f"{stem}.tex": latex.as_document(tables),
        f"{stem}.md": tables_text(tables, "markdown"),
    }
    for table in tables:
        texts[f"tables/{table.name}.tex"] = latex.as_latex(table)
        texts[f"tables/{table.name}.csv"] = render.as_csv(table)
    files = {name: text.encode() for name, text in texts.items()}
    for plot, picture in plots:
        contents = {"png": picture.png, "pdf": picture.pdf, "csv": plot.csv.encode()}
        files |= {f"plots/{plot.name}.{ending}": content for ending, content in contents.items()}
    return files
