"""A suite's means over all domains, beside those that a paper published."""

from collections.abc import Sequence

from feddg_bench.reporting.suites.custom import CustomSuite
from feddg_bench.reporting.suites.custom.layout import name_cells, quoted_by_place, quoted_cell, score_cell
from feddg_bench.reporting.suites.custom.matching import Panel
from feddg_bench.reporting.suites.custom.notes import QUOTED, table_notes
from feddg_bench.reporting.tables.standard import average_heading
from feddg_bench.reporting.tables.table import Cell, Table


def all_domains_table(suite: CustomSuite, panels: Sequence[Panel], of: Table) -> Table | None:
    """Give each measured row a line, and its published figures a line below it."""
    groups = {panel.dataset: (panel, panel.group) for panel in panels if panel.group}
    if not groups or not any(line.published for line in suite.rows):
        return None
    header, spanners, body = ["Method"], [("", 1)], []
    for panel, group in groups.values():
        header += [*map(group.letter, group.targets), average_heading(group)]
        spanners.append((panel.title, len(group.targets) + 1))
    names = name_cells(suite, panels)
    for place, line in suite.measured:
        ours, theirs = [names[place]], [Cell(f"{names[place].text}, published{QUOTED}")]
        for panel, group in groups.values():
            row, figures = panel.rows.get(place), quoted_by_place(suite, panel, place)
            ours += [score_cell(suite, group, row, name, "all_domains") for name in [*group.targets, None]]
            theirs += [quoted_cell(figures.get(target), suite.decimals) for target in [*panel.targets, None]]
        body += [ours, theirs] if line.published else [ours]
    return Table(
        f"{of.name}-all-domains",
        f"{group.metric.title} (%) as a plain mean over all domains: the held-out domain that heads the"
        " column, and each source's test share. It is not the score on an unseen domain.",
        header,
        body,
        "l".ljust(len(header), "r"),
        spanners,
        notes=[
            *table_notes(suite.model_copy(update={"baseline": None}), panels),
            f"{QUOTED} Not run here. {suite.published_note}".rstrip(),
        ],
        heading=f"{suite.name}: all domains",
        leading=True,
        environment=suite.environment,
        label=suite.label and f"{suite.label}-all-domains",
    )
