"""The full account of a suite's protocol, for a paper's appendix."""

from collections.abc import Iterator, Sequence

from feddg_bench.config.spaces import range_text
from feddg_bench.reporting import captions
from feddg_bench.reporting.notes import distinct, row_notes
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.table import Cell, Table, cells
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import setting_text

_AVERAGES = (
    "An average is taken over the targets for each seed first, and its spread is over those averages."
    " SD is the sample standard deviation over n seeds, and the standard error is SD/√n."
)
_GAINS = (
    "A gain's interval is Student's t over paired seeds, and gives the verdict on these domains. That on a"
    " new domain treats domains and seeds as crossed random effects."
)


def protocol_table(suite: Suite, panels: Sequence[Panel], main: Table) -> Table | None:
    """What each row ran as, and every setting that they shared."""
    blocks = [(panel.place(heading), block) for panel in panels for heading, block in panel.blocks.items()]
    if suite.title or not blocks:
        return None
    body, notes = [], []
    for place, block in blocks:
        for row in block.rows:
            seeds = len(block.seeds(row))
            done = f"{len(block.cells(row))}/{seeds * len(block.targets)}"
            body.append([Cell(row.title, row=row), *cells(place, row.label, seeds, done)])
        notes += [
            f"{captions.data_title(block.data)}. Targets: {', '.join(block.targets)}. Seeds:"
            f" {', '.join(map(str, sorted(set(block.runs.seed))))}."
            f" {captions.selection_text(block)} {captions.protocol_text(block)}",
            *_setting_notes(place, block),
            *row_notes(block),
        ]
    return Table(
        f"{main.name}-protocol",
        f"The protocol behind this table: {main.caption}",
        ["Method", "Data set", "Recipe", "Seeds", "Runs"],
        body,
        "lllrr",
        notes=distinct([*notes, f"{_AVERAGES} {_GAINS}" if suite.baseline else _AVERAGES]),
        heading=f"{suite.name}: protocol",
        environment="table" if suite.environment == "table" else "table*",
        label=suite.label and f"{suite.label}-protocol",
    )


def _setting_notes(place: str, block: Results) -> Iterator[str]:
    """What all rows have in common, and then what each row adds to it."""
    shared = [setting_text(*each) for each in block.shared_settings.items()]
    own = {row: _own_settings(row) for row in block.rows}
    # Repeated for each row, the common ranges would push a long table off its page.
    common = [text for text in own[block.rows[0]] if all(text in texts for texts in own.values())]
    yield f"{place}, all rows: {', '.join(shared + common)}."
    for row, texts in own.items():
        if rest := [text for text in texts if text not in common]:
            yield f"{place}, {row.title}: {', '.join(rest)}."


def _own_settings(row: Row) -> list[str]:
    """A row's parts' settings, and the ranges that it was searched in."""
    space = row.tuning.space if row.tuning else {}
    own = [name for name in row.settings if ("." in name or name in row.label_settings) and name not in space]
    texts = [setting_text(name, row.settings[name]) for name in own]
    if row.like:
        return texts + [f"{name} as chosen for {row.like.recipe}" for name in space]
    return texts + [f"{name} searched ({range_text(search)})" for name, search in space.items()]
