"""A suite's table in its printed shape."""

from collections.abc import Iterable, Sequence

from feddg_bench.analysis.results import Group
from feddg_bench.errors import InputError
from feddg_bench.reporting import captions
from feddg_bench.reporting.commands import Remedies, fill_commands, reproduce_command
from feddg_bench.reporting.suites import NO_WEIGHTING, Suite
from feddg_bench.reporting.suites.matching import Slot
from feddg_bench.reporting.tables.standard import average_heading, score_cell
from feddg_bench.reporting.tables.table import Cell, Table, embolden
from feddg_bench.store.identity import marks


def slot_cells(slot: Slot, target: str | None = None) -> list[Cell]:
    """A cell for each of a slot's recipes. The better of a pair on the same seeds is bold."""
    found = [
        score_cell(slot.group, row, target) if slot.group and row else Cell("missing") for row in slot.rows
    ]
    if len({tuple(row.seeds) for row in slot.found}) == 1:
        embolden(found)
    return found


def weighted_heading(suite: Suite, slots: Iterable[Slot]) -> str:
    """The name of the lines that have the suite's weighting."""
    weightings = (row.spec.weighting for slot in slots for row in slot.rows[1:] if row)
    titles = (weighting.title + marks([weighting]) for weighting in weightings)
    return f"with {next(titles, suite.weighting.partition(':')[0].upper())}"


def suite_table(suite: Suite, slots: Sequence[Slot], groups: Sequence[Group]) -> Table:
    # Any group of a data set can name its domains, also where a block has no runs.
    by_sample: dict[Group, list[Slot]] = {}
    for name in dict.fromkeys(slot.dataset for slot in slots):
        own = [slot for slot in slots if slot.dataset == name]
        candidates = [*(slot.group for slot in own), *(group for group in groups if group.data.name == name)]
        by_sample[next(filter(None, candidates))] = own
    weighted = [] if suite.weighting == NO_WEIGHTING else [weighted_heading(suite, slots)]
    table = (_averages if suite.layout == "averages" else _domains)(suite, by_sample, weighted)

    rows, rule = [row for slot in slots for row in slot.found], groups[0].rule
    used = [*by_sample, *filter(None, (slot.group for slot in slots))]
    sentences = [
        *(suite.title, table.caption, *captions.unusual_data(used)),
        *(captions.seeds_text(rows), captions.selection_text(rule, *used)),
        f"Preset {' and '.join(sorted({group.spec.preset for group in used}))}.",
        "The better of each pair is bold." * len(weighted),
    ]
    table.name, table.caption = (
        suite.name + rule.suffix + used[0].metric.suffix,
        " ".join(filter(None, sentences)),
    )
    table.align = "l".ljust(len(table.header), "r")
    table.rules = set(range(2, len(table.rows), 2)) if weighted else set()

    notes, remedies = captions.row_notes(rows), []
    if any(block.settings.get("copies") == "score" for block in suite.blocks):
        notes.append(captions.COPIES_SCORED)
    for sample, own in by_sample.items():
        for slot in own:
            notes += _slot_notes(suite, slot)
            remedies += [fill_commands(slot.group, slot.found)] if slot.group else []
        if any(None in slot.rows for slot in own):
            remedies.append(_whole_suite_command(suite, own, sample))
    table.notes = list(dict.fromkeys([*notes, *(note for each in remedies for note in each.notes)]))
    table.commands = list(dict.fromkeys(command for each in remedies for command in each.commands))
    return table


def _slot_notes(suite: Suite, slot: Slot) -> list[str]:
    if not (group := slot.group):
        return []
    notes, place = [], ", ".join(filter(None, [group.data.title, slot.block.heading.lower()]))
    if slot.item.on and slot.rows[0]:
        notes.append(f"{slot.item.heading} on {group.data.title} is {slot.rows[0].title}.")
    notes += [f"{place}: {captions.protocol_text(group)}", *captions.gap_notes(group, slot.found)]
    if len(group.targets) < len(group.spec.possible_targets):
        notes.append(f"{place}: averages cover only the targets {', '.join(group.targets)}.")
    for text, row in zip(suite.recipes(slot.item, slot.dataset), slot.rows, strict=True):
        # This table shows the suite's titles, which say nothing of further settings.
        if row and row.shown - set(row.recipe.asked_by(text) or ()):
            notes.append(f"{place}: {text} ran as {row.label}.")
    if len(slot.found) == 2:
        notes += captions.precision_notes([(slot.found[1], slot.found[0])])
    return notes


def _whole_suite_command(suite: Suite, slots: Sequence[Slot], sample: Group) -> Remedies:
    """Give `bench reproduce` the settings that the user chose for the stored runs, and none of a block's."""
    preset = sample.spec.preset
    supplied = {name for block in suite.blocks for name in block.settings}
    # The block with the fewest defaults of its own shows best what the user chose.
    filled = sorted(
        (slot for slot in slots if slot.found), key=lambda s: len(s.block.presets.get(preset, {}))
    )
    if not filled or not (group := filled[0].group):
        row = sample.rows[0]
        return reproduce_command(sample, {row: supplied | row.recipe.labelled}, suite.source)
    by_suite = {}
    for slot in (slot for slot in filled if slot.block is filled[0].block):
        for text, found in zip(suite.recipes(slot.item, slot.dataset), slot.rows, strict=True):
            if found:
                defaults = slot.block.presets.get(preset, {}).items()
                met = {name for name, value in defaults if found.recipe.has(name, value)}
                by_suite[found] = supplied | met | set(found.recipe.asked_by(text) or ())
    return reproduce_command(group, by_suite, suite.source)


def _metric_title(by_sample: dict[Group, list[Slot]]) -> str:
    groups = [*by_sample, *(slot.group for slots in by_sample.values() for slot in slots if slot.group)]
    if len(metrics := {group.metric for group in groups}) > 1:
        raise InputError("These runs select by different metrics. Choose one for the table with --metric.")
    return metrics.pop().title


def _lines(headings: Sequence[str], columns: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    """Turn columns, each with a cell for each heading, into lines."""
    return [
        [Cell(heading), *line] for heading, line in zip(headings, zip(*columns, strict=True), strict=True)
    ]


def _averages(suite: Suite, by_sample: dict[Group, list[Slot]], weighted: list[str]) -> Table:
    """Lay out a column for each method, and lines for each data set."""
    body = []
    for sample, slots in by_sample.items():
        columns = [slot_cells(slot) for slot in slots]
        for slot, column in zip(slots, columns, strict=True):
            for cell in column:
                cell.text += slot.mark if slot.item.on else ""
        body += _lines([sample.data.title, *weighted], columns)
    header = ["Data set", *(s.item.heading if s.item.on else s.title for s in next(iter(by_sample.values())))]
    spanners = [("", 1), *((block.heading, len(block.methods)) for block in suite.blocks)]
    return Table(
        "", f"{_metric_title(by_sample)} (%), averaged over the held-out domains.", header, body, "", spanners
    )


def _domains(suite: Suite, by_sample: dict[Group, list[Slot]], weighted: list[str]) -> Table:
    """Lay out a column for each target, and lines for each method."""
    header, spanners, body = ["Method"], [("", 1)], []
    for sample in by_sample:
        header += [*map(sample.letter, sample.targets), average_heading(sample)]
        spanners.append((sample.data.title, len(sample.targets) + 1))
    for slots in zip(*by_sample.values(), strict=True):
        columns = [
            slot_cells(slot, target)
            for sample, slot in zip(by_sample, slots, strict=True)
            for target in [*sample.targets, None]
        ]
        title = slots[0].title + (f" ({slots[0].block.heading})" if slots[0].block.heading else "")
        body += _lines([title, *weighted], columns)
    return Table("", f"{_metric_title(by_sample)} (%) on each held-out domain.", header, body, "", spanners)
