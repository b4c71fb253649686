"""A report: which tables and plots it has, printed or written to a folder."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from feddg_bench.config.study import MARGIN, checked_margin
from feddg_bench.errors import unknown
from feddg_bench.reporting import captions, files
from feddg_bench.reporting.suites.layout import suite_table
from feddg_bench.reporting.suites.official import official_table, on_track_table
from feddg_bench.reporting.suites.panels import Panel, fill_panels
from feddg_bench.reporting.suites.protocol import protocol_table
from feddg_bench.reporting.suites.published import all_domains_table, published_table
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.classes import class_table
from feddg_bench.reporting.tables.gains import by_target_table, control_notes, detail_table, gains_table
from feddg_bench.reporting.tables.latex import as_latex
from feddg_bench.reporting.tables.standard import (
    MOST_TARGET_COLUMNS,
    accuracy_table,
    cost_table,
    unfinished_table,
)
from feddg_bench.reporting.tables.table import Table
from feddg_bench.reporting.tables.tuning import chosen_table
from feddg_bench.reporting.tables.variations import grid_table
from feddg_bench.results.frames import gains_frame, runs_frame, trials_frame
from feddg_bench.results.gains import Comparison, Gains
from feddg_bench.results.grid import Point, grid_points
from feddg_bench.results.pairing import baseline_rows
from feddg_bench.results.results import Results
from feddg_bench.system.outputs import require_replaceable, write_outputs

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Picture, Plot

log = logging.getLogger(__name__)

FORMATS = ("text", "latex", "markdown", "csv", "html")


@dataclass
class Report:
    results: Results
    baseline: str | None = None
    suites: Sequence[Suite] = ()
    """Their tables come before the standard ones."""
    partial: bool = False
    """Whether unfinished runs are shown, in tables and plots of their own."""
    per_class: bool = False
    margin: float | None = None

    def __post_init__(self) -> None:
        checked_margin(self.margin)
        if any(suite.baseline == self.baseline for suite in self.suites):
            self.baseline = None  # The suite finds that row itself.
        if self.baseline and not baseline_rows(self.results.rows, self.baseline):
            raise unknown("baseline", self.baseline, sorted({row.label for row in self.results.rows}))

    @cached_property
    def _in_typed_order(self) -> list[Results]:
        """Each table's results. The CSV files keep one order, for the sake of scripts."""
        return [table.only(sorted(table.rows, key=lambda row: row.position)) for table in self.results.tables]

    @cached_property
    def _grid(self) -> list[Point]:
        return grid_points(self.results)

    @cached_property
    def _panels(self) -> list[list[Panel]]:
        """Each suite's rows. They are found once, as that may warn."""
        return [fill_panels(suite, self.results) for suite in self.suites]

    @cached_property
    def _gains(self) -> Gains:
        """All tables and plots take their gains from here, so that they agree."""
        panels = [panel for own in self._panels for panel in own]
        baselines = baseline_rows(self.results.unfiltered.rows, self.baseline) if self.baseline else []
        baselines += [panel.baseline for panel in panels if panel.baseline]
        margin = self.margin or next((suite.margin for suite in self.suites if suite.margin), MARGIN)
        of_suites = [pair for panel in panels for pair in panel.pairs.values()]
        return Gains(self.results, {row.key for row in baselines}, margin, of_suites)

    @cached_property
    def _filled_suites(self) -> list[tuple[Suite, list[Panel], Table]]:
        """Each suite with its rows and its main table."""
        filled = ([panel.with_gains(self._gains) for panel in own] for own in self._panels)
        return [
            (suite, panels, suite_table(suite, panels, self.results))
            for suite, panels in zip(self.suites, filled, strict=True)
        ]

    def _gains_frame(self) -> pd.DataFrame:
        tables = [(table, self._gains.within(table)) for table in self._in_typed_order]
        across = [
            gain for _, panels, _ in self._filled_suites for panel in panels for gain in panel.gains.values()
        ]
        for table, own in tables:  # A suite may compare a row with one of another table.
            own += [g for g in across if g.base.key.table != g.row.key.table == table.rows[0].key.table]
        return gains_frame(tables)

    def gains_frame(self) -> pd.DataFrame:
        """A line for each gain. A frame has no notes, so a missing control is told as a warning."""
        gains = [gain for table in self.results.tables for gain in self._gains.within(table)]
        if missing := list(control_notes(gains)):
            log.warning(" ".join(missing))
        return self._gains_frame()

    def tables(self, brief: bool = False) -> list[Table]:
        """Make the tables. `brief` leaves the main ones, for the end of a command that has trained."""
        with_scores = (self.results.runs.state == "done").any() or not (brief and self.partial)
        tables = self._suite_tables(brief, with_scores)
        if self._grid:
            tables.insert(
                0, replace(grid_table(self.results, self._grid), heading="Varied settings", leading=True)
            )
        for results in self._in_typed_order:
            for heading, table, leading in self._standard_tables(results, brief, with_scores):
                tables.append(
                    replace(table, heading=f"{heading}: {captions.short_name(results)}", leading=leading)
                )
        return tables

    @cached_property
    def _all_tables(self) -> list[Table]:
        return self.tables()

    def _suite_tables(self, brief: bool = False, with_scores: bool = True) -> list[Table]:
        tables: list[Table] = []
        for suite, panels, main in self._filled_suites:
            own: list[Table | None] = []
            if with_scores:
                own += [all_domains_table(suite, panels, main), main]
                twins = published_table(suite, panels), official_table(suite, panels)
                own += [twin and replace(twin, leading=True) for twin in twins]
            if not brief:
                own += [protocol_table(suite, panels, main), *self._chosen_for(suite, panels)]
            if self.partial:
                own.append(on_track_table(suite, panels))
            names = [table.name for table in own if table]
            tables += [
                replace(table, related=[n for n in names if n != table.name]) for table in own if table
            ]
        return tables

    def _chosen_for(self, suite: Suite, panels: Sequence[Panel]) -> Iterator[Table]:
        for table in (panel.results for panel in panels if panel.results and suite.trials):
            name = f"{suite.name}-chosen" + (f"-{table.data_name}" if len(panels) > 1 else "")
            yield replace(chosen_table(table), name=name, heading=f"Chosen settings on {table.data.title}")

    def _standard_tables(
        self, table: Results, brief: bool, with_scores: bool
    ) -> Iterator[tuple[str, Table, bool]]:
        """Yield each with its heading and whether it is a main one."""
        finished = any(len(table.cells(row)) for row in table.rows)
        if with_scores and not (brief and self.suites):
            yield table.metric.title, accuracy_table(table), True
        if gains := self._gains.within(table):
            # Under a suite's table, only its protocol tells it from another of the same data.
            has_twin = self.suites and sum(own.data == table.data for own in self.results.tables) > 1
            yield "Gains", gains_table(table, gains, brief and not has_twin), True
        if gains and not brief:
            yield "More on the gains", detail_table(table, gains), False
            if len(gains[0].cells.columns) > 1 and len(table.targets) <= MOST_TARGET_COLUMNS:
                yield "Gains by target", by_target_table(table, gains), False
        in_suites = {row.key for own in self._panels for panel in own for row in panel.rows.values()}
        if len(table.trials) and (brief or not in_suites >= {row.key for row in table.rows}):
            yield "Chosen settings", chosen_table(table), False
        if self.per_class and finished:
            yield "Classes", class_table(table), False
        if not brief and finished:
            yield "Cost", cost_table(table), False
        if self.partial and table.unfinished:
            yield "Unfinished runs", unfinished_table(table), not finished

    @cached_property
    def _titled_by_suites(self) -> list[tuple[str, str, Results]]:
        """The blocks whose rows stand under a suite's own titles, with a files' stem and a heading for each.

        Two blocks may have the same recipes, so they never share a plot. Pairs keep their own titles.
        """
        return [
            (
                f"{main.name}-{block.data_name}" + (f"-{number}" if len(panel.blocks) > 1 else ""),
                f"{panel.place(heading)}: {suite.heading}",
                block,
            )
            for suite, panels, main in self._filled_suites
            for panel in panels
            for number, (heading, block) in enumerate(panel.blocks.items(), 1)
            if not suite.weighting
        ]

    def _plotted(self) -> Iterator[tuple[str, Results, Sequence[Comparison]]]:
        """Yield each set of rows that has plots, with its files' stem. A suite's replaces a table's own."""
        in_suites = set()
        for stem, _, table in self._titled_by_suites:
            yield stem, table, self._gains.within(table)
            in_suites |= {row.key for row in table.rows}
        for table in self._in_typed_order:
            if self.baseline or not in_suites >= {row.key for row in table.rows}:
                yield table.name, table, self._gains.within(table)

    def plots(self) -> "list[Plot]":
        from feddg_bench.reporting.plots.official import official_plots
        from feddg_bench.reporting.plots.standard import standard_plots, unfinished_plots
        from feddg_bench.reporting.plots.studies import budget_plots, sensitivity_plots

        plots: list[Plot] = []
        for suite, panels, _ in self._filled_suites:
            plots += official_plots(suite, panels, self.partial)
        for stem, table, gains in self._plotted():
            plots += standard_plots(stem, table, gains)
            if table.trial_count:
                plots += budget_plots(stem, table)
        for table in self._in_typed_order:
            if self.partial and table.unfinished:
                plots += unfinished_plots(table)
        if self._grid:
            plots += sensitivity_plots(self.results, self._grid)
        return plots

    def _page(self, tables: Sequence[Table], plots: "Sequence[tuple[Plot, Picture]]") -> str:
        from feddg_bench.reporting.page import as_page

        titled = [(heading, table) for _, heading, table in self._titled_by_suites]
        return as_page(tables, plots, self._in_typed_order, titled)

    def printed(self, format: str, colour: bool = False, brief: bool = False) -> str:
        if format == "csv":
            return files.frame_csv(runs_frame(self.results, self.partial))
        if format == "html":
            return self._page(self._all_tables, files.drawn(self.plots()))
        return files.tables_text(self.tables(brief) if brief else self._all_tables, format, colour)

    def write(self, folder: Path, subfolder: str = "") -> Path:
        """Write the report into a folder or one below it, and return which. Suites' LaTeX lies at the top.

        A subfolder holds one study, so its files need no digests in their names.
        """
        tables, plots = self._all_tables, self.plots()
        if subfolder:
            tables = [replace(t, name=self._short(t.name), label=t.label or f"tab:{t.name}") for t in tables]
            plots = [replace(plot, name=self._short(plot.name)) for plot in plots]
        pictures = files.drawn(plots, folder / subfolder)
        contents = files.report_files("report", tables, pictures, self._page(tables, pictures))
        contents["runs.csv"] = self.printed("csv").encode()
        if len(gains := self._gains_frame()):
            contents["gains.csv"] = files.frame_csv(gains).encode()
        if len(self.results.trials):
            contents["trials.csv"] = files.frame_csv(trials_frame(self.results)).encode()
        at_the_top = {f"{table.name}.tex": as_latex(table).encode() for table in self._suite_tables()}
        with tempfile.TemporaryFile() as history:  # A large store's would take hundreds of megabytes.
            history.writelines(text.encode() for text in files.history_csv(self.results, self.partial))
            below = {
                str(Path(subfolder, name)): own for name, own in (contents | {"history.csv": history}).items()
            }
            write_outputs(folder, at_the_top | below)
        return folder / subfolder

    def _short(self, name: str) -> str:
        """Take the digest out of a name, unless it tells two tables of one data set apart."""
        tables = self.results.tables
        for table in tables:
            is_alone = sum(other.data_name == table.data_name for other in tables) == 1
            if is_alone and name.startswith(start := f"{table.data_name}-{table.digest[:6]}"):
                return table.data_name + name.removeprefix(start)
        return name


def require_room_for_report(folder: Path, subfolder: str, suites: Sequence[Suite] = ()) -> None:
    """Refuse, before any training, a folder in which the report's main files would replace a user's."""
    names = ["runs.csv", "history.csv", "report.tex", "report.md", "report.html"]
    require_replaceable(
        folder, [*(f"{subfolder}/{name}" for name in names), *(f"{s.name}.tex" for s in suites)]
    )
