"""What stands under a format-2 table, and the full account of its protocol for the appendix."""

import shlex
from collections.abc import Iterator, Sequence

from feddg_bench.analysis.queries import setting_text
from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.selection import SOURCE_VAL
from feddg_bench.config.spaces import range_text
from feddg_bench.reporting import captions
from feddg_bench.reporting.commands import Remedies, fill_commands, reproduce_command
from feddg_bench.reporting.suites.custom import CustomSuite
from feddg_bench.reporting.suites.custom.matching import Panel, departures, unasked_settings
from feddg_bench.reporting.tables.table import Cell, Table, cells

QUOTED = "§"
_SPREADS = {"sd": "Mean ± SD", "se": "Mean ± standard error", "none": "Mean"}


def table_notes(suite: CustomSuite, panels: Sequence[Panel]) -> list[str]:
    """How to read the cells, in one line, and then each caveat and gap."""
    groups = [panel.group for panel in panels if panel.group]
    rows = [row for group in groups for row in group.rows]
    notes = [" ".join(_legend(suite, groups))] if groups else []
    if any(line.quoted for line in suite.rows):
        notes.append(f"{QUOTED} Quoted from another paper, under its protocol: not run here, and not ranked.")
    notes += captions.caveats(rows) + captions.unusual_data(groups) + captions.clip_notes(rows)
    if staged := dict.fromkeys(row.title for row in rows if row.stage):
        notes.append(f"Adapted to unlabelled target images: {', '.join(staged)}.")
    for panel in panels:
        notes += [f"{panel.title}: " * (len(panels) > 1) + note for note in _gaps(suite, panel)]
    return list(dict.fromkeys(notes))


def _legend(suite: CustomSuite, groups: Sequence[Group]) -> Iterator[str]:
    counts = sorted({len(row.seeds) for group in groups for row in group.rows})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    yield "One seed." if counts == [1] else f"{_SPREADS[suite.spread]} over {seeds} seeds."
    if suite.marks and any(row.seeds != group.rows[0].seeds for group in groups for row in group.rows):
        yield "Only rows with equal seeds are ranked."
    if suite.caption and (metrics := {group.metric.title for group in groups if group.metric.suffix}):
        yield f"Scores are {' or '.join(sorted(metrics))}."
    if (place := suite.baseline_place) is not None:
        line = suite.rows[place]
        titles = (row.title for g in groups for row in g.rows if row.recipe.answers_to(line.recipe or ""))
        interval = " [95% interval]" * (counts != [1])
        yield f"Gain{interval}: over {line.given_title or next(titles, line.recipe)}, paired by seed."
    if suite.trials:
        yield f"Each row is tuned with {suite.trials} trial(s)."
    if groups[0].rule is not SOURCE_VAL:
        yield captions.selection_text(groups[0].rule, *groups)
    for preset in sorted({group.spec.preset for group in groups} & captions.PRESET_WARNINGS.keys()):
        yield f"Preset {preset}: {captions.PRESET_WARNINGS[preset]}."
    if any(group.spec.settings.has_clip for group in groups):
        yield captions.SEEN_BY_CLIP
    if suite.settings.get("copies") == "score":
        yield captions.COPIES_SCORED


def _gaps(suite: CustomSuite, panel: Panel) -> Iterator[str]:
    budget = f" with {suite.trials} trial(s)" * bool(suite.trials)
    if not (group := panel.group):
        yield f"No row has run{budget}."
        return
    absent = [line.given_title or line.recipe or "" for at, line in suite.measured if at not in panel.rows]
    if absent:
        yield f"Not run{budget}: {', '.join(absent)}."
    if copies := captions.copies_text(group):
        yield copies
    yield from captions.gap_notes(group, group.rows)
    if len(group.targets) < len(group.spec.possible_targets):
        yield f"Averages cover only the targets {', '.join(group.targets)}."
    changed = {setting_text(n, row.recipe.settings[n]) for row in group.rows for n in departures(suite, row)}
    changed |= {
        f"preset {row.spec.preset}" for row in group.rows if suite.preset not in (None, row.spec.preset)
    }
    if changed:
        yield f"Unlike the suite's protocol, this ran with {', '.join(sorted(changed))}."
    for place, row in panel.rows.items():
        if unasked_settings(suite, place, row) or row.code:
            yield f"{suite.rows[place].given_title or suite.rows[place].recipe} ran as {row.label}."
    if suite.baseline and (base := panel.rows.get(suite.baseline_place or 0)):
        yield from captions.precision_notes((row, base) for row in group.rows)


def remedies(suite: CustomSuite, panels: Sequence[Panel]) -> Remedies:
    """The commands that fill the table's gaps."""
    found = []
    supplied = {name for _, line in suite.measured for name in suite.settings_of(line)}
    for panel in panels:
        found += [fill_commands(panel.group, panel.group.rows)] if panel.group else []
        if len(panel.rows) == len(suite.measured):
            continue
        if like := panel.group or panel.sample:
            by_suite = {
                row: supplied | row.recipe.labelled for row in like.rows[: None if panel.group else 1]
            }
            found.append(reproduce_command(like, by_suite, suite.source))
        else:
            found.append(_on_another_set(suite, panels, panel.dataset, supplied))
    commands, notes = ([text for each in found for text in each[side]] for side in (0, 1))
    return Remedies(list(dict.fromkeys(commands)), list(dict.fromkeys(notes)))


def _on_another_set(
    suite: CustomSuite, panels: Sequence[Panel], dataset: str, supplied: set[str]
) -> Remedies:
    """Carry the settings of the runs that exist over to a data set that has none."""
    words = ["bench", "reproduce", suite.source, "--dataset", suite.beside(dataset)]
    if not (like := next((panel.group for panel in panels if panel.group), None)):
        return Remedies([shlex.join(words)], [])
    by_suite = {row: supplied | row.recipe.labelled for row in like.rows}
    return reproduce_command(like, by_suite, suite.source, suite.beside(dataset))


def protocol_table(suite: CustomSuite, panels: Sequence[Panel], of: Table) -> Table | None:
    """What each row ran as, and every setting that they shared."""
    body, notes = [], []
    for panel in panels:
        if not (group := panel.group):
            continue
        for row in group.rows:
            done = f"{len(row.picks)}/{len(group.cells(row))}"
            body.append([Cell(row.title, row=row), *cells(panel.title, row.label, len(row.seeds), done)])
        notes += [
            f"{captions.data_title(group.data)}. Targets: {', '.join(group.targets)}. Seeds:"
            f" {', '.join(map(str, sorted({seed for row in group.rows for seed in row.seeds})))}."
            f" {captions.selection_text(group.rule, group)} {captions.protocol_text(group)}",
            *_setting_notes(panel.title, group),
            *captions.row_notes(group.rows),
        ]
    notes.append(
        "An average is taken over the targets for each seed first, and its spread is over those averages."
        " SD is the sample standard deviation over n seeds, and the standard error is SD/√n."
        + " Gains are paired by seed, with Student's t intervals that are not corrected for their number."
        * bool(suite.baseline)
    )
    table = Table(
        f"{of.name}-protocol",
        f"The protocol behind this table: {of.caption}",
        ["Method", "Data set", "Recipe", "Seeds", "Runs"],
        body,
        "lllrr",
        notes=list(dict.fromkeys(notes)),
        heading=f"{suite.name}: protocol",
        environment="table" if suite.environment == "table" else "table*",
        label=suite.label and f"{suite.label}-protocol",
    )
    return table if body else None


def _setting_notes(title: str, group: Group) -> Iterator[str]:
    """What all rows have in common, and then what each row adds to it."""
    shared = [setting_text(*each) for each in group.shared_settings.items()]
    own = {row: _own_settings(row) for row in group.rows}
    # Repeated for each row, the common ranges would push a long table off its page.
    common = [text for text in own[group.rows[0]] if all(text in texts for texts in own.values())]
    yield f"{title}, all rows: {', '.join(shared + common)}."
    for row, texts in own.items():
        if rest := [text for text in texts if text not in common]:
            yield f"{title}, {row.title}: {', '.join(rest)}."


def _own_settings(row: Row) -> list[str]:
    """A row's parts' settings, and the ranges that it was searched in."""
    space = row.recipe.tuning.space if row.recipe.tuning else {}
    own = [name for name in row.recipe.settings if ("." in name or name in row.telling) and name not in space]
    texts = [setting_text(name, row.recipe.settings[name]) for name in own]
    return texts + [f"{name} searched ({range_text(search)})" for name, search in space.items()]
