"""What a row of a table leads to on the page: its runs, their settings and classes, and their command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from feddg_bench.analysis.metrics import MACRO_F1
from feddg_bench.analysis.queries import setting_text
from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.traces import Traces
from feddg_bench.reporting import captions
from feddg_bench.reporting.commands import Remedies, fill_commands
from feddg_bench.reporting.tables.table import Table, cells
from feddg_bench.system.files import json_digest

MOST_CLASS_CELLS = 100_000


@dataclass(frozen=True)
class RowDetails:
    row: Row
    settings: list[str]
    runs: Table
    classes: Table
    repeat: Remedies


def anchor(row: Row) -> str:
    """A row's place on the page. A suite's retitled copy of it has the same."""
    return f"row-{json_digest(list(map(str, row.recipe.key)))[:10]}"


def row_details(groups: Sequence[Group], traces: Traces) -> Iterator[list[RowDetails]]:
    """Yield the details of each table's rows."""
    size = sum(len(g.rows) * len(g.targets) * len(g.data.classes) for g in groups)
    for group in groups:
        yield [
            RowDetails(
                row,
                _settings(row),
                _runs_table(group, row),
                _class_table(group, row, traces) if size <= MOST_CLASS_CELLS else _no_classes(_TOO_MANY),
                fill_commands(replace(group, rows=[row]), [row], every_run=True),
            )
            for row in group.rows
        ]


_TOO_MANY = "There are too many classes for this page. `bench report --per-class` lists their scores."


def _settings(row: Row) -> list[str]:
    searched = row.recipe.tuning.space if row.recipe.tuning else {}
    settings = {"preset": row.spec.preset} | row.recipe.settings | dict.fromkeys(searched, "(searched)")
    return [setting_text(k, value) for k, value in settings.items() if k not in row.spec.data.idle_settings]


def _runs_table(group: Group, row: Row) -> Table:
    body = []
    for cell in group.cells(row):
        entry = row.entries.get(cell)
        for run in entry.members if entry else []:
            target = cell[0] + (f" from {source}" if (source := run.recipe.spec.source) else "")
            if pick := (run.pick(row.rule, row.metric) if source else row.picks.get(cell)):
                scores = [pick.round, f"{pick.score:.2f}", f"{pick.source_val:.2f}"]
            else:
                scores = ["–", "failed" if run.folder.failure() else "missing", "–"]
            drawn = ", ".join(setting_text(*each) for each in run.drawn.items()) or "the defaults"
            body.append(cells(target, cell[1], *scores, run.run.id, *[drawn] * bool(group.trials)))
    header = ["Target", "Seed", "Round", group.metric.title, "Source val", "Run"]
    header += ["Chosen settings"] * bool(group.trials)
    return Table("", "", header, body, "lrrrr".ljust(len(header), "l"))


def _class_table(group: Group, row: Row, traces: Traces) -> Table:
    if not group.rule.kept:
        return _no_classes(f"--select {group.rule.name} chooses rounds whose counts by class are not kept.")
    if not (means := traces.class_means(row, f1=group.metric is MACRO_F1)):
        return _no_classes("Release 1 kept no counts by class." if row.picks else "No run has finished.")
    body = [
        cells(name, *(f"{own[name]:.2f}" if name in own else "–" for own in means.values()))
        for name in group.data.classes
    ]
    words = "F1" if group.metric is MACRO_F1 else "Recall"
    caption = f"{words} (%), as the mean over the finished runs. {captions.selection_text(group.rule, group)}"
    return Table("", caption, ["Class", *map(group.letter, means)], body, "l" + "r" * len(means))


def _no_classes(reason: str) -> Table:
    return Table("", reason, [], [], "")
