"""What a row of a table leads to on the page: its runs, their settings and classes, and their command."""

from collections.abc import Sequence
from dataclasses import dataclass

from feddg_bench.reporting.commands import Remedies, row_commands
from feddg_bench.reporting.sharing import shareable_command
from feddg_bench.reporting.tables.classes import row_class_table
from feddg_bench.reporting.tables.table import Table, cells
from feddg_bench.results.results import LEFT_OUT, Results
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import setting_text
from feddg_bench.system.files import json_digest

MOST_CLASS_CELLS = 100_000
MOST_RUNS_WITH_COMMANDS = 2000
_TOO_MANY = "There are too many classes for this page. `bench report --per-class` lists their scores."


@dataclass(frozen=True)
class RowDetails:
    row: Row
    settings: list[str]
    runs: Table
    classes: Table
    repeat: Remedies


def anchor(row: Row) -> str:
    """A row's place on the page. A suite's retitled copy of it has the same."""
    return f"row-{json_digest(list(map(str, row.key)))[:10]}"


def row_details(named: Sequence[tuple[str, Results]]) -> list[tuple[str, list[RowDetails]]]:
    """Each table's name, with the details of its rows."""
    size = sum(len(table.rows) * len(table.targets) * len(table.data.classes) for _, table in named)
    run_count = sum(len(table.runs) for _, table in named)

    def details(table: Results, row: Row) -> RowDetails:
        classes = (
            row_class_table(table, row) if size <= MOST_CLASS_CELLS else Table("", _TOO_MANY, [], [], "")
        )
        places = dict.fromkeys(zip(table.of(row).target, table.of(row).seed, strict=True))
        runs = _runs_table(table, row, with_commands=run_count <= MOST_RUNS_WITH_COMMANDS)
        return RowDetails(row, _settings(row), runs, classes, row_commands(table, row, [*places]))

    return [(name, [details(table, row) for row in table.rows]) for name, table in named]


def _settings(row: Row) -> list[str]:
    settings = {"preset": row.spec.preset} | row.settings | dict.fromkeys(row.searched, "(searched)")
    return [setting_text(k, value) for k, value in settings.items() if k not in row.spec.data.idle_settings]


def _runs_table(table: Results, row: Row, with_commands: bool) -> Table:
    header, body = ["Target", "Seed", "Round", table.metric.title, "Source val", "Run"], []
    for run in (run for run in table.of(row).itertuples() if run.stored and run.state != LEFT_OUT):
        texts = [run.target + (f" from {run.source}" if run.source else ""), run.seed]
        if run.state == "done":
            texts += [int(run.round), f"{run.score:.2f}", f"{run.source_val:.2f}", run.stored.id]
        else:
            texts += ["–", "failed" if run.state == "failed" else "missing", "–", run.stored.id]
        if row.tuning:
            drawn = ", ".join(setting_text(*each) for each in run.drawn.items())
            texts.append("–" if run.trial is None else drawn or "the defaults")
        if with_commands:
            commands = row_commands(table, row, [(run.target, run.seed)]).commands
            texts.append(" ".join(map(shareable_command, commands)) or "–")
        body.append(cells(*texts))
    if row.tuning:
        header.append("Chosen settings")
    if with_commands:
        header.append("Command")
    caption = "" if with_commands else "For one run, change the row's --targets and --seeds."
    return Table("", caption, header, body, "lrrrr".ljust(len(header), "l"))
