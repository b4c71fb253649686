"""A report: which tables and plots it has, printed or written to a folder."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from feddg_bench.analysis.pairing import Comparison, baseline_rows, compare
from feddg_bench.analysis.results import Group, file_stem
from feddg_bench.analysis.variations import Point
from feddg_bench.config.settings import has_roles
from feddg_bench.errors import unknown
from feddg_bench.reporting import captions, files
from feddg_bench.reporting.ordering import in_typed_order
from feddg_bench.reporting.suites import AnySuite, Suite
from feddg_bench.reporting.suites.custom import CustomSuite
from feddg_bench.reporting.suites.custom.layout import custom_table
from feddg_bench.reporting.suites.custom.matching import Panel, fill_panels
from feddg_bench.reporting.suites.custom.notes import protocol_table
from feddg_bench.reporting.suites.custom.published import all_domains_table
from feddg_bench.reporting.suites.layout import suite_table
from feddg_bench.reporting.suites.matching import Slot, fill_slots
from feddg_bench.reporting.suites.official import official_table, on_track_table
from feddg_bench.reporting.suites.published import published_table
from feddg_bench.reporting.tables.classes import class_table
from feddg_bench.reporting.tables.standard import (
    MOST_TARGET_COLUMNS,
    accuracy_table,
    cost_table,
    gains_table,
    unfinished_table,
)
from feddg_bench.reporting.tables.table import Table
from feddg_bench.reporting.tables.tuning import chosen_table
from feddg_bench.reporting.tables.variations import grid_table
from feddg_bench.system.outputs import require_replaceable, write_outputs

if TYPE_CHECKING:
    from feddg_bench.analysis.traces import Traces
    from feddg_bench.reporting.plots.figure import Plot

FORMATS = ("text", "latex", "markdown", "csv", "html")


def _is_as_published(group: Group) -> bool:
    """Whether a table has what published ones have: accuracies, with each domain left out in turn."""
    return not (group.metric.suffix or has_roles(group.spec.settings))


@dataclass
class Report:
    groups: Sequence[Group]
    baseline: str | None = None
    suites: Sequence[AnySuite] = ()
    """Their tables come before the standard ones."""
    partial: bool = False
    """Whether unfinished runs are shown, in tables and plots of their own."""
    grid: Sequence[Point] = ()
    """The points of `--vary`."""
    per_class: bool = False
    methods: str | Sequence[str] = ()
    """The recipes as they were typed, whose order the rows follow."""

    def __post_init__(self) -> None:
        if self.baseline and not any(baseline_rows(group, self.baseline) for group in self.groups):
            raise unknown(
                "baseline", self.baseline, sorted({row.label for g in self.groups for row in g.rows})
            )

    @cached_property
    def _shown(self) -> Sequence[Group]:
        """The groups as tables and plots have them. The CSV files keep one order, for the sake of scripts."""
        return in_typed_order(self.groups, self.methods)

    @cached_property
    def _filled_suites(self) -> list[tuple[Suite, list[Slot]]]:
        return [(suite, fill_slots(suite, self.groups)) for suite in self.suites if isinstance(suite, Suite)]

    @cached_property
    def _custom_suites(self) -> list[tuple[CustomSuite, list[Panel]]]:
        return [
            (each, fill_panels(each, self.groups)) for each in self.suites if isinstance(each, CustomSuite)
        ]

    @cached_property
    def _custom_tables(self) -> list[tuple[Table, Table | None, Table | None]]:
        """Each table with its means over all domains and its protocol. Made once, as that may warn."""
        tables = [(each, custom_table(*each, self.groups)) for each in self._custom_suites]
        return [
            (replace(table, leading=True), all_domains_table(*each, table), protocol_table(*each, table))
            for each, table in tables
        ]

    @cached_property
    def _traces(self) -> "Traces":
        from feddg_bench.analysis.traces import Traces

        return Traces(self.groups[0].rule)

    def tables(self, brief: bool = False) -> list[Table]:
        """Make the tables. `brief` leaves the main ones, for the end of a command that has trained."""
        finished = any(row.summaries for group in self.groups for row in group.rows)
        with_results = finished or not (brief and self.partial)
        tables = [_headed("Varied settings", grid_table(self.grid), leading=True)] if self.grid else []
        for table, all_domains, protocol in self._custom_tables if with_results else []:
            tables += [all_domains, table, None if brief else protocol]
        for suite, slots in self._filled_suites:
            if with_results:
                tables.append(_headed(suite.name, suite_table(suite, slots, self.groups), leading=True))
            if with_results and all(_is_as_published(slot.group) for slot in slots if slot.group):
                tables.append(_headed(f"{suite.name}: published figures", published_table(suite, slots)))
                tables.append(_headed(f"{suite.name}: official runs", official_table(suite, slots)))
            if self.partial:
                tables.append(_headed(f"{suite.name}: unfinished runs", on_track_table(suite, slots)))
        for group in self._shown:
            for heading, table, leading in self._group_tables(group, brief, with_results):
                tables.append(_headed(f"{heading}: {captions.short_name(group)}", table, leading))
        return list(filter(None, tables))

    @cached_property
    def _all_tables(self) -> list[Table]:
        return self.tables()

    def _group_tables(
        self, group: Group, brief: bool, with_results: bool
    ) -> Iterator[tuple[str, Table, bool]]:
        """Yield a group's tables, each with its heading and whether it is a main one."""
        finished = any(row.summaries for row in group.rows)
        if with_results and not (brief and self.suites):
            yield group.metric.title, accuracy_table(group), True
        if gains := compare(group, self.baseline):
            yield "Gains", gains_table(group, gains), True
        several = not brief and 1 < len(group.targets) <= MOST_TARGET_COLUMNS
        if several and (gains := compare(group, self.baseline, group.targets)):
            yield "Gains by target", gains_table(group, gains), False
        if group.trials:
            yield "Chosen settings", chosen_table(group), False
        if self.per_class and finished:
            yield "Classes", class_table(group), False
        if not brief and finished:
            yield "Cost", cost_table(group), False
        if self.partial and group.unfinished:
            yield "Unfinished runs", unfinished_table(group), not finished

    def _plotted(self) -> Iterator[tuple[str, Group, Sequence[Comparison]]]:
        """Yield each set of rows that has plots, with its files' stem. A suite's replaces a table's own."""
        in_suites = set()
        for (suite, panels), (table, *_) in zip(self._custom_suites, self._custom_tables, strict=True):
            for number, panel in enumerate(panels, 1):
                if group := panel.group:
                    base = panel.rows.get(suite.baseline_place or 0) if suite.baseline else None
                    gains = compare(group, base.label if base else None)
                    yield f"{table.name}-{file_stem(group.data.name) or number}", group, gains
                    in_suites |= {row.recipe.key for row in group.rows}
        for group in self._shown:
            if self.baseline or not in_suites >= {row.recipe.key for row in group.rows}:
                yield group.name, group, compare(group, self.baseline)

    def plots(self) -> "list[Plot]":
        from feddg_bench.reporting.plots.official import official_plots
        from feddg_bench.reporting.plots.standard import standard_plots, unfinished_plots
        from feddg_bench.reporting.plots.studies import budget_plots, sensitivity_plots

        plots = [plot for each in self._filled_suites for plot in official_plots(*each, self.partial)]
        for stem, group, gains in self._plotted():
            plots += standard_plots(stem, group, gains, self._traces)
            plots += budget_plots(stem, group) if group.trials else []
        for group in self._shown if self.partial else []:
            plots += unfinished_plots(group) if group.unfinished else []
        return plots + (list(sensitivity_plots(self.grid)) if self.grid else [])

    def _page(self, tables: Sequence[Table], plots: "Sequence[Plot]") -> str:
        from feddg_bench.reporting.page import Explored, as_page

        titled = [(suite.name, p.group) for suite, panels in self._custom_suites for p in panels if p.group]
        return as_page(tables, plots, Explored(self._shown, titled, self._traces))

    def printed(self, format: str, colour: bool = False, brief: bool = False) -> str:
        if format == "csv":
            return files.runs_csv(self.groups, self.partial)
        if format == "html":
            files.warn_of_fonts(plots := self.plots())
            return self._page(self._all_tables, plots)
        return files.tables_text(self.tables(brief) if brief else self._all_tables, format, colour)

    def write(self, folder: Path) -> None:
        tables, contents = self._all_tables, {"runs.csv": files.runs_csv(self.groups, self.partial).encode()}
        if any(group.trials for group in self.groups):
            contents["trials.csv"] = files.trials_csv(self.groups).encode()
        contents["history.csv"] = self._history()
        plots = self.plots()
        write_outputs(
            folder, contents | files.report_files("report", tables, plots, self._page(tables, plots))
        )

    def _history(self) -> bytes:
        """Parse each record, once: the traces that this leaves are all that the plots and the page need."""
        history = io.BytesIO()  # Unlike a join, it holds a large history only once.
        runs = files.history_csv(self.groups, self.partial, self._traces.history)
        history.writelines(run.encode() for run in runs)
        return history.getvalue()


def require_room_for_report(folder: Path, suites: Sequence[AnySuite] = ()) -> None:
    """Refuse, before any training, a folder in which the report's main files would replace a user's."""
    names = ["runs.csv", "history.csv", *(f"report.{ending}" for ending in ("tex", "md", "txt", "html"))]
    require_replaceable(folder, names + [f"{suite.name}.{end}" for suite in suites for end in ("tex", "csv")])


def _headed(heading: str, table: Table | None, leading: bool = False) -> Table | None:
    return table and replace(table, heading=heading, leading=leading)
