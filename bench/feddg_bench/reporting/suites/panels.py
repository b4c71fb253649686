"""A suite's rows on each of its data sets."""

import contextlib
import logging
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.names import key
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.suites.files import BUILT_IN, load_suites
from feddg_bench.reporting.suites.matching import Matcher
from feddg_bench.reporting.suites.suite import Suite, dataset_key
from feddg_bench.results.gains import Comparison, Gains
from feddg_bench.results.pairing import Pair
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row, differing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Panel:
    """One data set's part of a suite's table."""

    suite: Suite
    dataset: str
    """As the suite or the command names it."""
    matcher: Matcher
    stored: Results | None
    """Any stored table of that data set."""
    rows: dict[int, Row]
    """The rows that were found, by the places of their lines, and under the suite's titles."""
    results: Results | None
    """Of those rows alone."""
    gains: dict[int, Comparison] = field(default_factory=dict)
    """Of its `pairs`, by the place of the first."""

    @property
    def pairs(self) -> dict[int, Pair]:
        """By place, each row with what its gain is over: the baseline, or itself without the weighting."""
        bases = {twin: base for base, *twins in self.suite.places for twin in twins}
        if (baseline := self.suite.baseline_place) is not None:
            bases = dict.fromkeys(self.rows.keys() - {baseline}, baseline)
        found = self.rows
        return {at: (found[at], found[bases[at]]) for at in sorted(bases) if {at, bases[at]} <= found.keys()}

    def with_gains(self, gains: Gains) -> "Panel":
        made = {place: gains.of(*pair) for place, pair in self.pairs.items()}
        return replace(self, gains={place: gain for place, gain in made.items() if gain})

    @cached_property
    def blocks(self) -> dict[str, Results]:
        """The results of each block that has any, by its heading."""
        rows = defaultdict(list)
        for place, row in self.rows.items():
            rows[self.suite.lines[place].block].append(row)
        if not self.results or len(rows) == 1:
            return dict.fromkeys(rows, self.results) if self.results else {}
        return {heading: self.results.only(own) for heading, own in rows.items()}

    def block_of(self, place: int) -> Results | None:
        return self.blocks.get(self.suite.lines[place].block)

    @property
    def baseline(self) -> Row | None:
        place = self.suite.baseline_place
        return None if place is None else self.rows.get(place)

    @property
    def sample(self) -> Results | None:
        """Results that can name its domains."""
        return self.results or self.stored

    @property
    def name(self) -> str:
        return self.sample.data.name if self.sample else dataset_key(self.dataset)

    @property
    def title(self) -> str:
        if self.sample:
            return self.sample.data.title
        return KNOWN[self.name].title if self.name in KNOWN else Path(self.dataset).stem

    def place(self, block: str) -> str:
        """Name the data set and a block, as a note opens with them."""
        return f"{self.title}, {block.lower()}" if block else self.title

    @cached_property
    def domains(self) -> list[tuple[str, ...]]:
        """Each domain's letter, name and other spellings. Empty if neither a run nor the catalog has them."""
        known = KNOWN[self.name].domains if self.name in KNOWN else ()
        usual = {each.name: (each.letter, each.name, *each.spellings) for each in known}
        if not self.sample:
            return list(usual.values())
        data = self.sample.data
        return [(*pair, *usual.get(pair[1], ())) for pair in zip(data.letters, data.domains, strict=True)]

    @cached_property
    def targets(self) -> list[int]:
        """The places of the domains that have a column."""
        shown = self.results.targets if self.results else [name for _, name, *_ in self.domains]
        return [place for place, (_, name, *_) in enumerate(self.domains) if name in shown]


def fill_panels(suite: Suite, results: Results) -> list[Panel]:
    """Find each measured line on each data set of the suite, or else of the results."""
    stored = sorted({table.data.name for table in results.tables}, key=lambda name: (name != "pacs", name))
    panels = [_panel(suite, dataset, results) for dataset in suite.datasets or stored]
    if len({row.spec.settings.metric for panel in panels for row in panel.rows.values()}) > 1 and not (
        results.asked_metric or results.rule.reads_target
    ):
        raise InputError("These runs select by different metrics. Choose one for the table with --metric.")
    if not suite.datasets:
        panels = [panel for panel in panels if panel.rows] or panels
        for name in {name for line in suite.rows for name in line.quoted} - {key(p.dataset) for p in panels}:
            log.warning(f"{suite.source}: the table has no data set {name}, so what it quotes is not shown.")
    valid = ["digits", *KNOWN, *stored]
    for name in {name for line in suite.rows for name in line.on} - set(map(key, valid)):
        log.warning(
            f"{suite.source}: at on.{name}: {unknown('data set', name, valid)} That recipe is not used."
        )
    return panels


def complete_suites(results: Results) -> list[Suite]:
    """The built-in suites for any data set that have all of their lines on each one here."""
    complete, datasets = [], {table.data.name for table in results.tables}
    for suite in (suite for name in BUILT_IN for suite in load_suites(name)):
        if suite.datasets or suite.select not in (None, results.rule.name):
            continue
        with contextlib.suppress(InputError):
            found = sum(len(panel.rows) for panel in fill_panels(suite, results))
            if found == len(datasets) * len(suite.lines):
                complete.append(suite)
    return complete


def _panel(suite: Suite, dataset: str, results: Results) -> Panel:
    tables = [table for table in results.tables if _is_of(table, suite.beside(dataset))]
    matcher = Matcher(suite, tables[0].data.name if tables else dataset)
    found = matcher.match([row for table in tables for row in table.rows if has_budget(row, suite)])
    rows = {}
    for place, row in found.items():
        line, asked = suite.lines[place], matcher.asked(place, row)
        peers = [other for at, other in found.items() if suite.lines[at].block == line.block]
        shown = [name for name in differing(peers) if name in asked and not row.is_usual(name)]
        # A pair's title names both of its rows, so those keep their own.
        rows[place] = replace(
            row, label_settings=shown, given_title="" if suite.weighting else line.given_title
        )
    own = results.only({rows[place]: found[place] for place in rows}) if rows else None
    return Panel(suite, dataset, matcher, next(iter(tables), None), rows, own)


def has_budget(row: Row, suite: Suite) -> bool:
    if not row.tuning:
        return not suite.trials
    return (row.tuning.trials, row.tuning.search) == (suite.trials, suite.search or "per-seed")


def _is_of(table: Results, dataset: str) -> bool:
    if key(table.data.name) in (key(dataset), dataset_key(dataset)):
        return True
    # A folder may hold a named set under another name.
    claim = next(filter(None, table.runs.stored)).folder.claim()
    study = table.rows[0].study or (claim and claim.study)
    return bool(study and dataset_key(study.datasets[0]) == dataset_key(dataset))
