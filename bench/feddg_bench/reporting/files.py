"""Tables and plots in each format, as one text or as the files of a folder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from pydantic_core import to_json

from feddg_bench.analysis.entries import Entry
from feddg_bench.analysis.frames import client_scores, histories, runs_frame, trials_frame
from feddg_bench.analysis.results import Group
from feddg_bench.errors import first_few
from feddg_bench.reporting.tables import latex, render
from feddg_bench.reporting.tables.table import Table
from feddg_bench.store.records import Round

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Plot

log = logging.getLogger(__name__)


def runs_csv(groups: Sequence[Group], partial: bool) -> str:
    frame = runs_frame(groups, partial)
    return render.csv_text([frame.columns, *frame.rows])


def trials_csv(groups: Sequence[Group]) -> str:
    frame = trials_frame(groups)
    return render.csv_text([frame.columns, *frame.rows])


def history_csv(
    groups: Sequence[Group], partial: bool, read: Callable[[Entry], list[Round]] = Entry.history
) -> Iterator[str]:
    """Give the history as CSV, a run at a time. It may have millions of lines, so names are quoted once."""

    def quoted(*values: object) -> str:
        return render.csv_text([values]).removesuffix("\n")

    columns, runs = histories(groups, partial, read)
    client_name = cache(quoted)
    yield render.csv_text([columns])
    for run in runs:
        before, after, lines = quoted(*run.before), quoted(*run.after), []
        turns = [client for played in run.rounds for client in played.clients]
        scores = _number_lines(list(map(client_scores, turns)))
        logged = _number_lines([[*map(turn.logged.get, run.logged)] for turn in turns] if run.logged else [])
        merged = _number_lines([(played.source_val, played.target_accuracy) for played in run.rounds])
        validated = _number_lines([[played.val_domain] for played in run.rounds] if run.validated else [])
        for r, played in enumerate(run.rounds):
            end = f"{next(merged)},{after}" + (f",{next(validated)}" if run.validated else "")
            lines += [
                f"{before},{r},{client_name(c.client)},{next(scores)},{end}"
                + (f",{next(logged)}\n" if run.logged else "\n")
                for c in played.clients
            ]
        yield "".join(lines)


def _number_lines(lines: Sequence[Sequence[float | None]]) -> Iterator[str]:
    """Join each line's numbers by commas, at full precision. JSON does that many times faster than `repr`."""
    return iter(to_json(lines).decode()[2:-2].replace("null", "").split("],["))


def tables_text(tables: Sequence[Table], format: str, colour: bool = False) -> str:
    """Write tables as `text`, `latex` or `markdown`."""
    if format == "text":
        return "\n".join(render.as_text(table, colour) for table in tables)
    return "\n".join(map(latex.as_latex if format == "latex" else render.as_markdown, tables))


def warn_of_fonts(plots: "Sequence[Plot]") -> None:
    if texts := sorted({f"'{text}'" for plot in plots for text in plot.undrawable}):
        log.warning(
            f"No installed font has all the characters of {first_few(texts)}, so the plots show boxes for"
            " them. Install a font that has them and delete matplotlib's font cache, or use other names."
        )


def report_files(
    stem: str, tables: Sequence[Table], plots: "Sequence[Plot]", page: str = ""
) -> dict[str, bytes]:
    """Make a file of each table and plot under its own name, and of all of them together under `stem`."""
    from feddg_bench.reporting.page import as_page

    warn_of_fonts(plots)
    texts = {
        f"{stem}.tex": latex.as_document(tables),
        f"{stem}.md": tables_text(tables, "markdown"),
        f"{stem}.txt": tables_text([replace(t, commands=t.shared_commands) for t in tables], "text"),
        f"{stem}.html": page or as_page(tables, plots),
    }
    for table in tables:
        texts |= {f"{table.name}.tex": latex.as_latex(table), f"{table.name}.csv": render.as_csv(table)}
    pictures: dict[str, bytes] = {}
    for plot in plots:
        twin = f"{plot.name}-plot.csv" if f"{plot.name}.csv" in texts else f"{plot.name}.csv"
        texts[twin] = plot.csv
        pictures |= {f"{plot.name}.png": plot.png, f"{plot.name}.pdf": plot.pdf}
    return pictures | {name: text.encode() for name, text in texts.items()}
