"""The table of a suite of format 2."""

import logging
from collections.abc import Collection, Sequence
from statistics import fmean

from feddg_bench.analysis.pairing import gain_over
from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.statistics import NEGLIGIBLE, sample_sd
from feddg_bench.reporting import captions
from feddg_bench.reporting.suites.custom import AVERAGE, CustomSuite
from feddg_bench.reporting.suites.custom.matching import Panel
from feddg_bench.reporting.suites.custom.notes import QUOTED, remedies, table_notes
from feddg_bench.reporting.suites.custom.ticks import tick_columns
from feddg_bench.reporting.tables import latex, measure
from feddg_bench.reporting.tables.standard import average_heading
from feddg_bench.reporting.tables.table import Cell, Table

log = logging.getLogger(__name__)

Column = tuple[str, list[Cell]]
"""A heading, and a cell for each of the suite's rows."""


def custom_table(suite: CustomSuite, panels: Sequence[Panel], groups: Sequence[Group]) -> Table:
    """Lay out the table, and warn if it will be too small to read."""
    ticks = tick_columns(suite, panels)
    columns: list[Column] = [("Method", name_cells(suite, panels)), *ticks.items()]
    spanners = [("", len(columns))]
    for panel in panels:
        own = _panel_columns(suite, panel)
        spanners.append((panel.title, len(own)))
        columns += own
    header = [heading for heading, _ in columns]
    if all(width == 1 for _, width in spanners[1:]):
        for place, panel in enumerate(panels, 1 + len(ticks)):
            header[place] = panel.title + (f" ({header[place]})" if header[place] != "Avg" else "")
        spanners = []
    shown, gaps = next((panel.group for panel in panels if panel.group), groups[0]), remedies(suite, panels)
    table = Table(
        suite.name + shown.rule.suffix + shown.metric.suffix,
        suite.caption or f"{shown.metric.title} (%) on held-out domains.",
        header,
        [list(line) for line in zip(*(cells for _, cells in columns), strict=True)],
        ("l" + "c" * len(ticks)).ljust(len(header), "r"),
        spanners,
        rules={place for place, line in enumerate(suite.rows) if line.rule_above and place},
        notes=table_notes(suite, panels) + gaps.notes,
        commands=gaps.commands,
        heading=suite.name,
        environment=suite.environment,
        label=suite.label,
        caption_latex=suite.caption_latex,
        drawn_rules=True,
    )
    table.tight = measure.is_too_wide(table) and suite.environment != "tabular"
    if (size := measure.printed_size(table)) < measure.SMALLEST:
        log.warning(
            f"{suite.source}: the table would shrink to about {size:.1f} pt in a CVPR"
            f" {'column' if suite.environment == 'table' else 'page'}, and {measure.SMALLEST} pt is the least"
            f" that reads well. Try {_remedy(suite, panels)}."
        )
    return table


def _remedy(suite: CustomSuite, panels: Sequence[Panel]) -> str:
    options = {
        'environment = "table*"': suite.environment == "table",
        'spread = "none"': suite.spread != "none",
        "decimals = 1": suite.decimals > 1,
        'layout = "averages"': suite.layout == "domains",
        "a suite for each data set": len(panels) > 1,
        "no baseline": bool(suite.baseline),
    }
    return ", or ".join([*filter(options.get, options), "shorter titles"][:3])


def name_cells(suite: CustomSuite, panels: Sequence[Panel]) -> list[Cell]:
    found = []
    for place, line in enumerate(suite.rows):
        rows = [panel.rows[place] for panel in panels if place in panel.rows]
        marked = max(rows, key=lambda row: len(row.mark_notes), default=None)
        title = (
            marked.title if marked else (line.given_title or line.recipe or "") + QUOTED * bool(line.quoted)
        )
        # Our marks follow the user's own LaTeX, as they follow her title.
        marks = title.removeprefix(line.given_title) if line.given_title else "†" * ("†" in title)
        marks += marked.suffix if marked and not line.given_title else ""
        source = line.latex + latex.escape(marks) if line.latex else latex.escape(title)
        cite = f"~\\cite{{{','.join(line.cite)}}}" if line.cite else ""
        found.append(Cell(title, latex=source + cite, row=next(iter(rows), None)))
    return found


def _panel_columns(suite: CustomSuite, panel: Panel) -> list[Column]:
    targets: list[int | None] = [*panel.targets] if suite.layout == "domains" else []
    targets += [None] * (len(targets) != 1)
    quoted = {at: quoted_by_place(suite, panel, at) for at, line in enumerate(suite.rows) if line.quoted}
    columns = []
    for target in targets:
        name = None if target is None else panel.domains[target][1]
        cells = [
            quoted_cell(quoted[place].get(target), suite.decimals)
            if place in quoted
            else score_cell(suite, panel.group, panel.rows.get(place), name)
            for place in range(len(suite.rows))
        ]
        _mark(suite.marks, [(cells[place], row) for place, row in panel.rows.items()])
        average = average_heading(panel.group) if panel.group else "Avg"
        columns.append((average if target is None else panel.domains[target][0], cells))
    for place, row in panel.rows.items():
        columns[-1][1][place].row = row
    if suite.baseline:
        columns.append(("Gain", [_gain_cell(suite, panel, place) for place in range(len(suite.rows))]))
    return columns


def score_cell(
    suite: CustomSuite, group: Group | None, row: Row | None, target: str | None, of: str = "score"
) -> Cell:
    """The mean over seeds with its spread. A cell that lacks some of its seeds says so, and isn't ranked."""
    if not group or not row:
        return Cell("missing")
    if any(getattr(pick, of) is None for pick in row.picks.values()):
        return Cell("–")
    if not (scores := list(group.scores(row, target, of).values())):
        return Cell(captions.absence(row, [target] if target else group.targets))
    text = f"{fmean(scores):.{suite.decimals}f}"
    rounded, sd = float(text), sample_sd(scores)
    if sd is not None and suite.spread != "none":
        text += f" ± {sd / (len(scores) ** 0.5 if suite.spread == 'se' else 1):.{suite.decimals}f}"
    if len(scores) < len(row.seeds):
        return Cell(f"{text} ({len(scores)}/{len(row.seeds)})")
    return Cell(text, rounded)


def _mark(marks: Sequence[str], column: Sequence[tuple[Cell, Row]]) -> None:
    """Mark the best and the second among the federated rows that have the most seeds."""
    federated = [(cell, row) for cell, row in column if not row.is_reference]
    seeds = max((row.seeds for _, row in federated), key=len, default=[])
    rivals = [cell for cell, row in federated if row.seeds == seeds and cell.value is not None]
    values = sorted({cell.value or 0 for cell in rivals}, reverse=True)
    for mark, value in zip(marks, values, strict=False):
        for cell in rivals if len(rivals) > 1 else []:
            if cell.value == value:
                setattr(cell, mark, True)


def _gain_cell(suite: CustomSuite, panel: Panel, place: int) -> Cell:
    if place == suite.baseline_place:
        return Cell("")
    row, base = panel.rows.get(place), panel.rows.get(suite.baseline_place or 0)
    if not (panel.group and row and base and (gain := gain_over(panel.group, row, base))):
        return Cell("–")
    mean, *ends = (f"{number:+.{suite.decimals}f}" for number in (gain.mean, *(gain.interval or ())))
    seeds = len({*row.seeds, *base.seeds})
    return Cell(
        mean + f" [{', '.join(ends)}]" * bool(ends) + f" ({gain.pairs}/{seeds})" * (gain.pairs < seeds)
    )


def quoted_by_place(suite: CustomSuite, panel: Panel, place: int) -> dict[int | None, float]:
    """A quoted row's figures by their domains' places, with its average under None."""
    name = next((each for each in panel.names if each in suite.rows[place].figures), "")
    average = suite.rows[place].figures.get(name, {}).get(AVERAGE)
    figures = suite.quoted_figures(place, name, panel.domains) if panel.domains else {}
    possible = panel.group.spec.possible_targets if panel.group else panel.domains
    if average is not None and len(figures) == len(possible) > 0 and not _is_mean(average, figures.values()):
        log.warning(
            f"{suite.source}: at rows.{place}.quoted.{name}: the average {average:g} doesn't fit its cells,"
            f" whose mean is {fmean(figures.values()):.2f}. It is shown as you gave it."
        )
    found: dict[int | None, float] = dict(figures.items())
    # A paper's average covers every target, so it can't stand beside ours over fewer.
    if average is not None and len(panel.targets) == len(possible):
        found[None] = average
    elif figures and figures.keys() >= set(panel.targets):
        found[None] = fmean(figures[target] for target in panel.targets)
    return found


def _is_mean(average: float, figures: Collection[float]) -> bool:
    """Whether the rounding of the cells and of the average can explain the gap between them."""
    own, *others = (len(f"{each:.6f}".rstrip("0").partition(".")[2]) for each in (average, *figures))
    # TOML drops a figure's final zeros, so 86.0 is taken to have a decimal if the cells have any.
    steps = 10 ** -max(own, min(1, max(others))) + 10 ** -max(others)
    return abs(average - fmean(figures)) <= steps / 2 + NEGLIGIBLE


def quoted_cell(figure: float | None, decimals: int) -> Cell:
    """Round a tie up, as a reader who checks the figure against its source does."""
    return Cell("–" if figure is None else f"{figure + NEGLIGIBLE:.{decimals}f}")
