"""Our figures beside those that the GA paper's supplement printed."""

import csv
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from feddg_bench.analysis.pairing import gain_over
from feddg_bench.analysis.queries import setting_text
from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.selection import SOURCE_VAL
from feddg_bench.config.layers import preset_settings
from feddg_bench.config.values import as_text
from feddg_bench.data.catalog import KNOWN
from feddg_bench.reporting import captions
from feddg_bench.reporting.suites import Suite
from feddg_bench.reporting.suites.layout import slot_cells, weighted_heading
from feddg_bench.reporting.suites.matching import Slot
from feddg_bench.reporting.tables.standard import average_heading, interval_text
from feddg_bench.reporting.tables.table import Cell, Table, cells

_PAPERS_SPLITS = {"pacs": "the official lists", "officehome": "its own random 90/10"}
_STANDING_DIFFERENCES = (
    "In every run here: source validation weights clients by size, where GA's code uses its moving weights;"
    " the supplement names no backbone and no settings for these methods, so the paper's protocol is taken to"
    " be that of GA's released code, and the methods' settings are ours."
)

_Figures = dict[tuple[str, ...], dict[str, str]]
"""The lines of published.csv, by data set, setting, method and domain."""


def published_table(suite: Suite, slots: Sequence[Slot]) -> Table | None:
    """Set a suite's pairs and their gains beside the supplement's, if it names one of its tables."""
    groups = [slot.group for slot in slots if slot.group]
    if suite.published_table is None or not groups:
        return None
    figures, rules, notes = _read_figures(suite.published_table), set(), []
    body: list[list[Cell]] = []
    for slot in slots:
        if not (group := slot.group):
            continue
        rules.add(len(body))
        for target in [*(group.targets if suite.layout == "domains" else []), None]:
            theirs, remarks = _published_cells(figures, slot, target)
            body.append([*_our_cells(group, slot, target), *theirs])
            notes += remarks
        notes.append(differences_note(group, slot, slot.block.settings))

    rows, rule = [row for slot in slots for row in slot.found], groups[0].rule
    pairs = [(slot.found[1], slot.found[0]) for slot in slots if len(slot.found) == 2]
    notes += [_STANDING_DIFFERENCES, *captions.row_notes(rows), *captions.precision_notes(pairs)]
    ours = ["Base", weighted_heading(suite, slots), "Gain", "95% interval"]
    return Table(
        f"{suite.name}-published{rule.suffix}",
        f"Measured here, beside the figures published in Table {suite.published_table} of the GA supplement"
        f" (Zhang et al., CVPR 2023), which have no error bars. {captions.seeds_text(rows)}"
        f" {' '.join([captions.selection_text(rule, *groups), *captions.unusual_data(groups)])}",
        ["Data set", "Method", "Target", *ours, "Base", "with GA", "Gain"],
        body,
        "lllrrrrrrr",
        [("", 3), ("Measured here", 4), ("Published", 3)],
        rules - {0} if suite.layout == "domains" else set(),
        list(dict.fromkeys(notes)),
    )


def differences_note(group: Group, slot: Slot, asked: Collection[str]) -> str:
    """List how a slot's runs depart from the paper's protocol, leaving out the settings in `asked`."""
    place = ", ".join(filter(None, [group.data.title, slot.block.heading.lower()]))
    found = dict.fromkeys(_differences(group, slot.found or group.rows, asked))
    return (
        f"{place}, preset {group.spec.preset}, differs from the paper's protocol in:"
        f" {'; '.join(found) or 'no setting'}."
    )


def _read_figures(table: int) -> _Figures:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        lines = [line for line in csv.DictReader(file) if int(line["table"]) == table]
    return {
        (line["dataset"].lower(), line["setting"], line["method"], line["domain"]): line for line in lines
    }


def _our_cells(group: Group, slot: Slot, target: str | None) -> list[Cell]:
    (base, weighted), clients = slot.rows, group.spec.settings.clients_per_domain
    gain = gain_over(group, weighted, base, target) if base and weighted else None
    method = (base.title if slot.item.on and base else slot.title) + f", {clients} clients/domain" * (
        clients > 1
    )
    return cells(
        *(group.data.title, method, group.letter(target) if target else average_heading(group)),
        *(cell.text for cell in slot_cells(slot, target)),
        *((f"{gain.mean:+.2f}", interval_text(gain)) if gain else ("–", "–")),
    )


def _published_cells(figures: _Figures, slot: Slot, target: str | None) -> tuple[list[Cell], list[str]]:
    """The published pair and its gain, with a note if the base is misprinted."""
    name, setting = slot.item.variant(slot.dataset).published or "", slot.block.published_setting or ""
    base, weighted = (
        figures.get((slot.dataset, setting, each, target or "avg")) for each in (name, f"{name}+GA")
    )
    if not base or not weighted:
        return cells("–", "–", "–"), []
    before, after, mark = float(base["accuracy"]), float(weighted["accuracy"]), "‡" * bool(base["remark"])
    texts = f"{before:.2f}{mark}", f"{after:.2f}", f"{after - before:+.2f}{mark}"
    return cells(*texts), [f"‡ {base['remark']}"] if mark else []


def _differences(group: Group, rows: Sequence[Row], asked: Collection[str]) -> Iterator[str]:
    paper, data = dict(preset_settings("paper")), group.data
    for row in rows:
        for name, value in captions.changes(row.recipe.settings, "paper").items():
            if name not in (*asked, "track_target", "precision"):
                yield f"{setting_text(name, value)} (paper: {as_text(paper.get(name))})"
    if any(used.precision != "fp32" for row in group.rows for used in row.training_environments):
        yield "bf16 arithmetic (paper: fp32)"
    if group.rule is not SOURCE_VAL:
        yield f"{group.rule.name} selection (paper: source validation)"
    for settings in (row.recipe.settings for row in rows):
        if "ga.variant" in settings and "ga.variant" not in asked:
            yield (
                f"GA's {settings['ga.variant']} variant, with step {settings['ga.step']} (the paper, its"
                " supplement and its code give three rules, and the paper's step of 0.05 is unconfirmed)"
            )
    if group.spec.settings.clients_per_domain > 1:
        yield "GA's rule for partial participation is ours (the paper gives none)"
    if data.name not in _PAPERS_SPLITS:
        yield "the paper has no figures for this data set"
    else:
        if data.split != "official":
            yield f"a {data.split} split (paper: {_PAPERS_SPLITS[data.name]})"
        if data.images != (usual := sum(domain.counts[0] for domain in KNOWN[data.name].domains)):
            yield f"{data.images:,} images (paper: {usual:,})"
    if len(group.targets) < len(data.domains):
        yield f"our averages cover {len(group.targets)} of {len(data.domains)} targets"
