"""A suite's main table."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from feddg_bench.reporting.suites.columns import Column, further_column
from feddg_bench.reporting.suites.notes import caption, remedies, table_notes
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.quoted import QUOTED, quoted_by_place, quoted_cell
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.suites.ticks import tick_columns
from feddg_bench.reporting.tables import latex, measure
from feddg_bench.reporting.tables.gains import interval_text
from feddg_bench.reporting.tables.scores import average_heading, mark_best, score_cell
from feddg_bench.reporting.tables.table import Cell, Table
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.store.identity import marks

log = logging.getLogger(__name__)


def suite_table(suite: Suite, panels: Sequence[Panel], results: Results) -> Table:
    """Lay out the table, and warn if it will be too small to read."""
    shown, gaps = next((panel.results for panel in panels if panel.results), results), remedies(suite, panels)
    table = replace(
        (_a_column_for_each_row if suite.layout == "methods" else _a_line_for_each_row)(suite, panels),
        name=suite.name + shown.rule.suffix + shown.metric.suffix,
        caption=caption(suite, panels, shown),
        notes=table_notes(suite, panels) + gaps.notes,
        commands=gaps.commands,
        heading=suite.heading,
        leading=True,
        environment=suite.environment,
        label=suite.label,
        caption_latex=suite.caption_latex,
    )
    if not suite.title:  # Such a table is made for a paper's main text.
        table.drawn_rules = True
        _warn_if_too_small(suite, panels, measure.fitted(table))
    return table


def _a_line_for_each_row(suite: Suite, panels: Sequence[Panel]) -> Table:
    ticks = tick_columns(suite, panels)
    columns: list[Column] = [("Method", name_cells(suite, panels)), *ticks.items()]
    spanners = [("", len(columns))]
    for panel in panels:
        own = _panel_columns(panel)
        spanners.append((panel.title, len(own)))
        columns += own
    header = [heading for heading, _ in columns]
    if all(width == 1 for _, width in spanners[1:]):
        for place, panel in enumerate(panels, 1 + len(ticks)):
            header[place] = panel.title + (f" ({header[place]})" if header[place] != "Avg" else "")
        spanners = []
    body = [list(line) for line in zip(*(cells for _, cells in columns), strict=True)]
    rules = {first for first, *twin in suite.places[1:] if twin or suite.lines[first].rule_above}
    return Table("", "", header, body, ("l" + "c" * len(ticks)).ljust(len(header), "r"), spanners, rules)


def _a_column_for_each_row(suite: Suite, panels: Sequence[Panel]) -> Table:
    """Give each data set a line of averages, and another with the suite's weighting."""
    body = []
    for panel in panels:
        scores = score_cells(panel)
        for place, row in panel.rows.items():
            scores[place].row = row
            if suite.lines[place].on:  # Its column's heading stands for several recipes.
                scores[place].text += row.dagger + marks(row.parts)
        headings = [panel.title, twin_heading(suite, panels)]
        for heading, places in zip(headings, zip(*suite.places, strict=True), strict=False):
            body.append([Cell(heading), *(scores[place] for place in places)])
    titles = [
        row.name if row.on else row_title(suite, panels, at)
        for row, at in zip(suite.rows, suite.places, strict=True)
    ]
    blocks = [(heading, len(list(rows))) for heading, rows in groupby(row.block for row in suite.rows)]
    rules = set(range(2, len(body), 2)) if suite.weighting else set()
    return Table("", "", ["Data set", *titles], body, "l" + "r" * len(titles), [("", 1), *blocks], rules)


def row_title(suite: Suite, panels: Sequence[Panel], places: Sequence[int]) -> str:
    """Name one of the suite's rows, with the marks of what ran for it."""
    line, found = suite.lines[places[0]], _found(panels, places)
    if not found:
        return line.name + QUOTED if line.quoted else line.name
    title = line.given_title or ("" if _found(panels, places[:1]) else line.recipe)
    candidates = found if title else _found(panels, places[:1])
    return replace(max(candidates, key=lambda row: len(row.dagger + row.suffix)), given_title=title).title


def twin_heading(suite: Suite, panels: Sequence[Panel]) -> str:
    """Name the lines that have the suite's weighting."""
    weightings = (
        row.spec.weighting for row in _found(panels, [at for _, *twin in suite.places for at in twin])
    )
    titles = (weighting.title + marks([weighting]) for weighting in weightings)
    return f"with {next(titles, suite.weighting.partition(':')[0].upper())}"


def _found(panels: Sequence[Panel], places: Sequence[int]) -> list[Row]:
    return [panel.rows[place] for place in places for panel in panels if place in panel.rows]


def name_cells(suite: Suite, panels: Sequence[Panel]) -> list[Cell]:
    cells = []
    for line, places in zip(suite.rows, suite.places, strict=True):
        title, found = row_title(suite, panels, places), _found(panels, places[:1])
        title += f" ({line.block})" if line.block else ""
        # Our marks follow the user's own LaTeX, as they follow her title.
        source = (
            line.latex + latex.escape(title.removeprefix(line.given_title))
            if line.latex
            else latex.escape(title)
        )
        cite = f"~\\cite{{{','.join(line.cite)}}}" if line.cite else ""
        cells.append(Cell(title, latex=source + cite, row=next(iter(found), None)))
        if suite.weighting:
            cells.append(Cell(twin_heading(suite, panels)))
    return cells


def score_cells(panel: Panel, target: str | None = None, measure: str = "score") -> list[Cell]:
    """A cell for each line, on a target or the average. Each is ranked in its pair, or else its block."""
    suite, cells = panel.suite, [Cell("missing") for _ in panel.suite.lines]
    for heading, block in panel.blocks.items():
        own = [place for place in panel.rows if suite.lines[place].block == heading]
        for place in own if target in (None, *block.targets) else []:
            cells[place] = score_cell(block, panel.rows[place], target, measure, suite.style)
        for rivals in suite.places if suite.weighting else [own]:
            mark_best(block, {panel.rows[at]: cells[at] for at in rivals if at in own}, suite.style)
    return cells


def _panel_columns(panel: Panel) -> list[Column]:
    suite = panel.suite
    targets: list[int | None] = [*panel.targets] if suite.layout == "domains" else []
    if len(targets) != 1:
        targets.append(None)
    quoted = {place: quoted_by_place(panel, place) for place, line in enumerate(suite.lines) if line.quoted}
    columns = []
    for target in targets:
        average = average_heading(panel.results) if panel.results else "Avg"
        letter, name = (average, None) if target is None else panel.domains[target][:2]
        cells = score_cells(panel, name)
        for place, figures in quoted.items():
            cells[place] = quoted_cell(figures.get(target), suite.decimals)
        columns.append((letter, cells))
    for place, row in panel.rows.items():
        columns[-1][1][place].row = row
    columns += (further_column(panel, name) for name in suite.columns)
    if suite.baseline:
        places = range(len(suite.lines))
        columns.append(("Gain", [_gain_cell(panel, place) for place in places]))
        if any(gain.here.interval for gain in panel.gains.values()):
            columns.append(("Verdict", [_verdict_cell(panel, place) for place in places]))
    return columns


def _gain_cell(panel: Panel, place: int) -> Cell:
    if place == panel.suite.baseline_place:
        return Cell("")
    if not (panel.results and (gain := panel.gains.get(place))):
        return Cell("–")
    decimals, paired = panel.suite.decimals, len(gain.by_seed)
    text = f"{gain.here.estimate.mean:+.{decimals}f}"
    if gain.here.interval:
        text += f" {interval_text(gain.here, decimals)}"
    seeds = len({*panel.results.seeds(gain.row), *panel.results.seeds(gain.base)})
    return Cell(f"{text} ({paired}/{seeds})" if paired < seeds else text)


def _verdict_cell(panel: Panel, place: int) -> Cell:
    gain = panel.gains.get(place)
    return Cell(f"{gain.here.verdict} / {gain.new_domain.verdict}" if gain else "")


def _warn_if_too_small(suite: Suite, panels: Sequence[Panel], table: Table) -> None:
    if (size := measure.printed_size(table)) >= measure.SMALLEST:
        return
    options = {
        'environment = "table*"': suite.environment == "table",
        'spread = "none"': suite.spread != "none",
        "decimals = 1": suite.decimals > 1,
        'layout = "averages"': suite.layout == "domains",
        "a suite for each data set": len(panels) > 1,
        "no baseline": bool(suite.baseline),
    }
    log.warning(
        f"{suite.source}: the table would shrink to about {size:.1f} pt in a CVPR"
        f" {'column' if table.environment == 'table' else 'page'}, and {measure.SMALLEST} pt is the least"
        f" that reads well. Try {', or '.join([*filter(options.get, options), 'shorter titles'][:3])}."
    )
