"""A suite's caption, what stands under its table, and the commands that fill its gaps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from feddg_bench.config.study import Study
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.commands import Remedies, fill_commands, joined, suite_command
from feddg_bench.reporting.suites.columns import column_note
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.quoted import QUOTED
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.gains import correction_text, gain_notes
from feddg_bench.reporting.tables.table import Hint
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.selection import SOURCE_VAL
from feddg_bench.results.typed import asked_settings, setting_text

_SPREADS = {"sd": "Mean ± SD", "se": "Mean ± standard error", "none": "Mean"}
_ALWAYS = ""
"""The kind of the notes that no suite can leave out: what a mark means, and what is missing."""

_Note = tuple[str, str]
"""A kind, as in a suite's `notes`, and a text."""


def blocks_of(panels: Sequence[Panel]) -> list[Results]:
    return [block for panel in panels for block in panel.blocks.values()]


def caption(suite: Suite, panels: Sequence[Panel], shown: Results) -> str:
    if not suite.title:
        return suite.caption or f"{shown.metric.title} (%) on held-out domains."
    blocks = blocks_of(panels) or [shown]
    over = " on each held-out domain" if suite.layout == "domains" else ", averaged over the held-out domains"
    return captions.sentences(
        suite.title,
        f"{shown.metric.title} (%){over}.",
        *captions.unusual_data(blocks),
        captions.seeds_text(*blocks) if suite.spread == "sd" else _spread_text(suite, blocks),
        captions.selection_text(*blocks),
        f"Preset {' and '.join(sorted({block.spec.preset for block in blocks}))}.",
        "The better of each pair is bold." if suite.weighting and suite.marks[:1] == ["bold"] else "",
    )


def table_notes(suite: Suite, panels: Sequence[Panel]) -> list[str]:
    """How to read the cells, and then each caveat and gap, of the kinds that the suite asks for."""

    def wanted(found: Iterable[_Note]) -> list[str]:
        return [
            text
            for kind, text in found
            if text and (kind in (_ALWAYS, *suite.notes) or isinstance(text, Hint))
        ]

    found = [captions.sentences(*wanted(_legend(suite, panels)))] if blocks_of(panels) else []
    found += wanted(_notes_on_rows(suite, blocks_of(panels)))
    for panel in panels:
        found += [f"{panel.title}: {note}" if len(panels) > 1 else note for note in _absent_rows(panel)]
        for heading, block in panel.blocks.items():
            is_named = heading or suite.title or len(panels) > 1
            start = f"{panel.place(heading)}: " if is_named else ""
            own = wanted(_block_notes(panel, block))
            found += [note if isinstance(note, Hint) else start + note for note in own]
    return notes.distinct(found)


def _of_kind(kind: str, texts: Iterable[str]) -> Iterator[_Note]:
    return ((kind, text) for text in texts)


def _notes_on_rows(suite: Suite, blocks: Sequence[Results]) -> Iterator[_Note]:
    rows = [row for block in blocks for row in block.rows]
    if any(line.quoted for line in suite.rows):
        yield (
            _ALWAYS,
            f"{QUOTED} Quoted from another paper, under its protocol: not run here, and not ranked.",
        )
    yield from _of_kind(_ALWAYS, notes.caveats(rows))
    if suite.title:
        yield from _of_kind("rows", notes.row_notes(*blocks))
        return
    yield from _of_kind("protocol", captions.unusual_data(blocks) + notes.clip_notes(rows))
    yield from _of_kind("rows", (notes.like_note(row) for row in rows if row.like))
    if staged := notes.distinct(row.title for row in rows if row.stage):
        # With marks, it explains why a column has two that are bold.
        text = f"Adapted to unlabelled target images, and ranked apart: {', '.join(staged)}."
        yield _ALWAYS if suite.marks else "rows", text


def _spread_text(suite: Suite, blocks: Sequence[Results]) -> str:
    counts = sorted({len(block.seeds(row)) for block in blocks for row in block.rows})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return "One seed." if counts == [1] else f"{_SPREADS[suite.spread]} over {seeds} seeds."


def _legend(suite: Suite, panels: Sequence[Panel]) -> Iterator[_Note]:
    if not suite.title:
        yield from _what_a_title_would_say(suite, blocks_of(panels))
    yield from _of_kind("spread", map(column_note, suite.columns))
    if (place := suite.baseline_place) is not None:
        title = suite.rows[place].given_title or next((p.baseline.title for p in panels if p.baseline), None)
        yield "gains", f"Gain: over {title or suite.rows[place].recipe}, paired by seed."
        gains = [gain for panel in panels for gain in panel.gains.values()]
        if any(gain.here.interval for gain in gains):
            yield "gains", f"{correction_text(gains)} Verdict: on these domains / on a new one."
    if any(suite.settings_of(line).get("copies") == "score" for line in suite.rows):
        yield "protocol", "This protocol also scores exact copies of training images."


def _what_a_title_would_say(suite: Suite, blocks: Sequence[Results]) -> Iterator[_Note]:
    """Give the least that a reader must know of the protocol, where a second table has the rest."""
    yield "spread", _spread_text(suite, blocks)
    if suite.marks and any(
        block.seeds(row) != block.seeds(block.rows[0]) for block in blocks for row in block.rows
    ):
        yield _ALWAYS, "Only rows with equal seeds are ranked."
    if suite.caption and blocks[0].metric.suffix:
        yield _ALWAYS, f"Scores are {blocks[0].metric.title}."
    if suite.trials:
        yield "protocol", f"Tuned: {captions.budget_text([row for block in blocks for row in block.rows])}."
    if blocks[0].rule is not SOURCE_VAL:
        yield _ALWAYS if blocks[0].rule.reads_target else "protocol", captions.selection_text(*blocks)
    for preset in sorted({block.spec.preset for block in blocks} & captions.PRESET_WARNINGS.keys()):
        yield "protocol", f"The runs use {captions.PRESET_WARNINGS[preset]}."
    if any(block.spec.settings.has_clip for block in blocks):
        yield "protocol", captions.SEEN_BY_CLIP


def _absent_rows(panel: Panel) -> list[str]:
    budget = f" with {panel.suite.trials} trial(s)" if panel.suite.trials else ""
    if not panel.rows:
        return [f"No row has run{budget}."]
    absent = notes.distinct(line.name for place, line in panel.suite.measured if place not in panel.rows)
    return [f"Not run{budget}: {', '.join(absent)}."] if absent else []


def _block_notes(panel: Panel, block: Results) -> Iterator[_Note]:
    suite, matcher = panel.suite, panel.matcher
    rows = {place: row for place, row in panel.rows.items() if row in block.rows}
    yield "protocol", captions.protocol_text(block) if suite.title else captions.copies_text(block)
    yield from _of_kind(_ALWAYS, notes.gap_notes(block))
    if len(block.targets) < len(block.spec.possible_targets):
        yield _ALWAYS, f"Averages cover only the targets {', '.join(block.targets)}."
    changed = {
        setting_text(k, row.settings[k]) for at, row in rows.items() for k in matcher.departures(at, row)
    }
    changed |= {
        f"preset {row.spec.preset}" for row in block.rows if suite.preset not in (None, row.spec.preset)
    }
    if changed:
        yield "protocol", f"Unlike the suite's protocol, this ran with {', '.join(sorted(changed))}."
    for place, row in rows.items():
        line = suite.lines[place]
        recipe = line.variant(panel.name).recipe
        if line.on and line in suite.rows:
            yield "rows", f"{line.name} is {replace(row, given_title='').title}."
        # Without a table of the protocol, nothing else would show what a title leaves out.
        is_hidden = suite.title and row.shown - (asked_settings(recipe, row) or {}).keys()
        has_extras = not line.like and any("." in name for name in matcher.extra_settings(place, row))
        if row.code or is_hidden or has_extras:
            yield "rows", f"{recipe if suite.weighting else line.name} ran as {row.label}."
    assert panel.results
    pairs = [pair for at, pair in panel.pairs.items() if at in rows]
    yield from _of_kind("gains", notes.precision_notes(panel.results, pairs))
    gains = [gain for place, gain in panel.gains.items() if place in rows]
    if gains and suite.baseline:
        yield from _of_kind("gains", gain_notes(panel.results, gains))


def remedies(suite: Suite, panels: Sequence[Panel]) -> Remedies:
    """The commands that fill the table's gaps."""
    found: list[Remedies] = []
    for panel in panels:
        found += map(fill_commands, panel.blocks.values())
        if len(panel.rows) < len(suite.measured):
            found.append(_command_for_absent_rows(panel, panels))
    return joined(found)


def _command_for_absent_rows(panel: Panel, panels: Sequence[Panel]) -> Remedies:
    """Give `bench reproduce` the user's settings of the runs that exist, here or on other data."""
    suite, dataset = panel.suite, panel.suite.beside(panel.dataset)
    asked: dict[str, Any] = {"suite": suite.source, "with_": suite.with_}
    fixed = {name for line in suite.rows for name in suite.settings_of(line)}
    if panel.stored and not panel.rows:
        any_row = panel.stored.only(panel.stored.rows[:1])
        return suite_command(any_row, asked, lambda row, name: name in fixed or name in row.labelled)
    like = next((each for each in (panel, *panels) if each.results), None)
    if not (like and like.results):
        return Remedies([Study(**asked, datasets=[dataset]).command()], [])
    places, matcher = {row: place for place, row in like.rows.items()}, like.matcher

    def is_supplied(row: Row, name: str) -> bool:
        met = matcher.defaults(places[row], row).keys() - matcher.departures(places[row], row)
        return name in fixed or name in met or name in matcher.asked(places[row], row)

    return suite_command(like.results, asked, is_supplied, "" if like is panel else dataset)
