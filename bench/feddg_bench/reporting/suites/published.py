"""Our figures beside those that papers have printed: the GA supplement's, and a suite's own quotations."""

import csv
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feddg_bench.config.layers import preset_settings
from feddg_bench.config.settings import has_roles
from feddg_bench.config.values import as_text
from feddg_bench.data.catalog import KNOWN
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.suites.layout import name_cells, row_title, score_cells, twin_heading
from feddg_bench.reporting.suites.notes import blocks_of, table_notes
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.quoted import QUOTED, quoted_by_place, quoted_cell
from feddg_bench.reporting.suites.suite import Line, Suite
from feddg_bench.reporting.tables.gains import correction_text, gain_notes, interval_text
from feddg_bench.reporting.tables.scores import average_heading
from feddg_bench.reporting.tables.table import Cell, Table, cells
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.selection import SOURCE_VAL
from feddg_bench.results.typed import setting_text

_PAPERS_SPLITS = {"pacs": "the official lists", "officehome": "its own random 90/10"}
_STANDING_DIFFERENCES = (
    "In every run here: source validation weights clients by size, where GA's code uses its moving weights;"
    " the supplement names no backbone and no settings for these methods, so the paper's protocol is taken to"
    " be that of GA's released code, and the methods' settings are ours."
)

_Figures = dict[tuple[str, ...], dict[str, str]]
"""The lines of published.csv, by data set, setting, method and domain."""


class Pair(NamedTuple):
    """One of a suite's rows on one data set, without the suite's weighting and with it."""

    panel: Panel
    block: Results
    line: Line
    places: tuple[int, ...]

    @property
    def rows(self) -> list[Row | None]:
        return [self.panel.rows.get(place) for place in self.places]

    @property
    def title(self) -> str:
        return row_title(self.panel.suite, [self.panel], self.places)

    @property
    def published_as(self) -> str:
        return self.line.variant(self.panel.name).published_as or ""

    def scores(self, target: str | None) -> list[str]:
        scores = score_cells(self.panel, target)
        return [scores[place].text for place in self.places]

    def differences(self, asked: Collection[str]) -> str:
        """List how its runs depart from the GA paper's protocol, leaving out the settings in `asked`."""
        found = notes.distinct(
            _differences(self.block, list(filter(None, self.rows)) or self.block.rows, asked)
        )
        return (
            f"{self.panel.place(self.line.block)}, preset {self.block.spec.preset}, differs from the paper's"
            f" protocol in: {'; '.join(found) or 'no setting'}."
        )


def pairs_of(suite: Suite, panels: Sequence[Panel]) -> list[Pair]:
    """Those whose blocks have runs."""
    return [
        Pair(panel, block, line, places)
        for panel in panels
        for line, places in zip(suite.rows, suite.places, strict=True)
        if (block := panel.block_of(places[0]))
    ]


def is_as_published(panels: Sequence[Panel]) -> bool:
    """Tell whether there are runs, and all give accuracies with each domain left out in turn."""
    blocks = blocks_of(panels)
    return bool(blocks) and not any(block.metric.suffix or has_roles(block.spec.settings) for block in blocks)


def published_table(suite: Suite, panels: Sequence[Panel]) -> Table | None:
    """Set a suite's pairs and their gains beside the GA supplement's, if it names one of its tables."""
    if not (suite.published_table and is_as_published(panels)):
        return None
    figures, blocks = _read_figures(suite.published_table), blocks_of(panels)
    body: list[list[Cell]] = []
    rules, remarks, precisions = set(), [], []
    for pair in pairs_of(suite, panels):
        rules.add(len(body))
        for target in [*pair.block.targets, None] if suite.layout == "domains" else [None]:
            theirs, remark = _published_cells(figures, pair, target)
            body.append([*_our_cells(pair, target), *theirs])
            remarks.append(remark)
        remarks.append(pair.differences(suite.settings_of(pair.line)))
        base, weighted = pair.rows
        precisions += notes.precision_notes(pair.block, [(weighted, base)] if base and weighted else [])
    gains = [gain for panel in panels for gain in panel.gains.values()]
    for panel in panels:
        remarks += gain_notes(panel.results, list(panel.gains.values())) if panel.results else []
    ours = "Base", twin_heading(suite, panels), "Gain", "Interval"
    return Table(
        f"{suite.name}-published{blocks[0].rule.suffix}",
        captions.sentences(
            f"Measured here, beside the figures published in Table {suite.published_table} of the GA"
            " supplement"
            " (Zhang et al., CVPR 2023), which have no error bars.",
            captions.seeds_text(*blocks),
            captions.selection_text(*blocks),
            correction_text(gains) if gains else "",
            "Those of single targets are also corrected for the targets."
            if gains and suite.layout == "domains"
            else "",
            *captions.unusual_data(blocks),
        ),
        ["Data set", "Method", "Target", *ours, "Base", "with GA", "Gain"],
        body,
        "lllrrrrrrr",
        [("", 3), ("Measured here", 4), ("Published", 3)],
        rules - {0} if suite.layout == "domains" else set(),
        notes.distinct([*remarks, _STANDING_DIFFERENCES, *notes.row_notes(*blocks), *precisions]),
        heading=f"Beside the GA supplement's Table {suite.published_table}",
    )


def all_domains_table(suite: Suite, panels: Sequence[Panel], main: Table) -> Table | None:
    """Give each measured row's mean over all domains, and its `published` figures a line below it."""
    if not any(line.published for line in suite.rows) or not (blocks := blocks_of(panels)):
        return None
    header, spanners, columns = ["Method"], [("", 1)], []
    for panel in panels:
        if table := panel.results:
            header += [*map(table.letter, table.targets), average_heading(table)]
            spanners.append((panel.title, len(table.targets) + 1))
            columns += [
                (panel, *each) for each in zip([*table.targets, None], [*panel.targets, None], strict=True)
            ]
    names, body = name_cells(suite, panels), []
    ours = [score_cells(panel, target, "all_domains") for panel, target, _ in columns]
    for place, line in suite.measured:
        body.append([names[place], *(Cell(column[place].text) for column in ours)])
        if line.published:
            figures = {panel.dataset: quoted_by_place(panel, place) for panel in panels if panel.results}
            theirs = (quoted_cell(figures[panel.dataset].get(at), suite.decimals) for panel, _, at in columns)
            body.append([Cell(f"{names[place].text}, published{QUOTED}"), *theirs])
    return Table(
        f"{main.name}-all-domains",
        f"{blocks[0].metric.title} (%) as a plain mean over all domains: the held-out domain that heads the"
        " column, and each source's test share. It is not the score on an unseen domain.",
        header,
        body,
        "l".ljust(len(header), "r"),
        spanners,
        notes=[
            *table_notes(suite.model_copy(update={"baseline": None}), panels),
            f"{QUOTED} Not run here. {suite.published_note}".rstrip(),
        ],
        heading="Means over all domains, beside the published ones",
        leading=True,
        environment=suite.environment,
        label=suite.label and f"{suite.label}-all-domains",
    )


def _read_figures(table: int) -> _Figures:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        lines = [line for line in csv.DictReader(file) if int(line["table"]) == table]
    return {
        (line["dataset"].lower(), line["setting"], line["method"], line["domain"]): line for line in lines
    }


def _our_cells(pair: Pair, target: str | None) -> list[Cell]:
    block, (base, _), gain = pair.block, pair.rows, pair.panel.gains.get(pair.places[1])
    answer = gain and (gain.on(target) if target else gain.here)
    method = base.title if pair.line.on and base else pair.title
    if (clients := block.spec.settings.clients_per_domain) > 1:
        method += f", {clients} clients/domain"
    return cells(
        *(block.data.title, method, block.letter(target) if target else average_heading(block)),
        *pair.scores(target),
        *((f"{answer.estimate.mean:+.2f}", interval_text(answer)) if answer else ("–", "–")),
    )


def _published_cells(figures: _Figures, pair: Pair, target: str | None) -> tuple[list[Cell], str]:
    """The published pair and its gain, with a note if the base is misprinted."""
    setting, methods = pair.line.published_setting or "", (pair.published_as, f"{pair.published_as}+GA")
    base, weighted = (figures.get((pair.panel.name, setting, method, target or "avg")) for method in methods)
    if not base or not weighted:
        return cells("–", "–", "–"), ""
    before, after, mark = float(base["accuracy"]), float(weighted["accuracy"]), "‡" if base["remark"] else ""
    texts = f"{before:.2f}{mark}", f"{after:.2f}", f"{after - before:+.2f}{mark}"
    return cells(*texts), mark and f"‡ {base['remark']}"


def _differences(block: Results, rows: Sequence[Row], asked: Collection[str]) -> Iterator[str]:
    paper, data = dict(preset_settings("paper")), block.data
    for row in rows:
        for name, value in captions.changes(row.settings, "paper").items():
            if name not in (*asked, "track_target", "precision"):
                yield f"{setting_text(name, value)} (paper: {as_text(paper.get(name))})"
    if any(used.precision != "fp32" for used in block.environments(*block.rows)):
        yield "bf16 arithmetic (paper: fp32)"
    if block.rule is not SOURCE_VAL:
        yield f"{block.rule.name} selection (paper: source validation)"
    for settings in (row.settings for row in rows):
        if "ga.variant" in settings and "ga.variant" not in asked:
            yield (
                f"GA's {settings['ga.variant']} variant, with step {settings['ga.step']} (the paper, its"
                " supplement and its code give three rules, and the paper's step of 0.05 is unconfirmed)"
            )
    if block.spec.settings.clients_per_domain > 1:
        yield "GA's rule for partial participation is ours (the paper gives none)"
    if data.name not in _PAPERS_SPLITS:
        yield "the paper has no figures for this data set"
    else:
        if data.split != "official":
            yield f"a {data.split} split (paper: {_PAPERS_SPLITS[data.name]})"
        if data.images != (usual := sum(domain.counts[0] for domain in KNOWN[data.name].domains)):
            yield f"{data.images:,} images (paper: {usual:,})"
    if len(block.targets) < len(data.domains):
        yield f"our averages cover {len(block.targets)} of {len(data.domains)} targets"
