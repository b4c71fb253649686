"""Our runs beside 24 logged PACS runs of the GA authors' code."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from feddg_bench.reporting import captions
from feddg_bench.reporting.notes import distinct, row_notes
from feddg_bench.reporting.suites.layout import twin_heading
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.published import Pair, is_as_published, pairs_of
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.scores import average_heading
from feddg_bench.reporting.tables.table import Cell, Table, cells
from feddg_bench.results.rows import Row
from feddg_bench.store.records import ClientRound, Round

CAUTION = (
    "The official runs are of the GA authors' code, made by a third party (the training logs in"
    " AHHHZ975/FedDG-Extension). Each is a single unseeded run, so it has no error bar. One of them, FedProx"
    " with GA on sketch, went to NaN after round 17 and ended at 19.65%."
)
_DATASET = "pacs"
_TRAINING_IMAGES = {"photo": 1499, "art_painting": 1840, "cartoon": 2107, "sketch": 3531}
"""In PACS's official lists. They weight source validation, as in our own runs."""
_CLIENT_SCORES = {
    "local_accuracy": ("Own accuracy", ".1f"),
    "global_accuracy": ("Merged accuracy", ".1f"),
    "local_loss": ("Own loss", ".3f"),
    "global_loss": ("Merged loss", ".3f"),
}


@cache
def official_runs() -> dict[tuple[str, str], list[Round]]:
    """Each logged run's history, by its recipe and target."""
    logged: dict[tuple[str, str], dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    with Path(__file__).with_name("official-runs.csv").open(encoding="utf-8", newline="") as file:
        for line in csv.DictReader(file):
            logged[line["recipe"], line["target"]][line["round"]].append(line)
    return {run: list(map(_as_round, rounds.values())) for run, rounds in logged.items()}


def _as_round(lines: Sequence[dict[str, str]]) -> Round:
    sizes = [_TRAINING_IMAGES[line["client"]] for line in lines]
    clients = [
        ClientRound.model_validate(
            {"client": line["client"], "weight": size / sum(sizes)} | {n: line[n] for n in _CLIENT_SCORES}
        )
        for line, size in zip(lines, sizes, strict=True)
    ]
    source_val = fmean([float(line["global_accuracy"]) for line in lines], sizes)
    target = float(lines[0]["target_accuracy"])
    return Round(source_val=source_val, target_accuracy=target, bytes_sent=0, clients=clients, notes=[])


def counterparts(suite: Suite, panels: Sequence[Panel]) -> Iterator[tuple[Pair, list[str]]]:
    """The pairs that have official runs, each with the logs' names for its recipes."""
    logged = list(dict.fromkeys(recipe for recipe, _ in official_runs())) if suite.official_runs else []
    for pair in pairs_of(suite, panels):
        names = sorted(name for name in logged if name.partition("+")[0] == pair.published_as)
        if pair.panel.name == _DATASET and names:
            yield pair, names[: len(pair.places)]


def official_table(suite: Suite, panels: Sequence[Panel]) -> Table | None:
    """Set our results beside the official runs', with the same rule applied to the same number of rounds."""
    if not (found := list(counterparts(suite, panels))) or not is_as_published(panels):
        return None
    block, body, notes = found[0][0].block, [], [CAUTION]
    rounds = min(block.spec.settings.rounds, *map(len, official_runs().values()))
    for pair, names in found:
        ours = zip(*(pair.scores(target) for target in [*block.targets, None]), strict=True)
        for heading, name, own in zip([pair.title, twin_heading(suite, panels)], names, ours, strict=False):
            histories = [official_runs()[name, target][:rounds] for target in block.targets]
            scores = [history[block.rule.choose(history)].target_accuracy or 0 for history in histories]
            marks = ["" if _is_finite(history[-1]) else "‡" for history in histories]
            theirs = zip([*scores, fmean(scores)], [*marks, max(marks)], strict=True)
            body.append(cells(heading, *own, *(f"{score:.2f}{mark}" for score, mark in theirs)))
            if any(marks):
                notes.append("‡ With the run that went to NaN.")
        notes.append(_departures(pair))
    notes.append(
        f"The official figures come from our selection rule on the first {rounds} of their"
        f" {len(next(iter(official_runs().values())))} logged rounds, with source validation weighted"
        " by size."
    )
    heads = [*map(block.letter, block.targets), average_heading(block)]
    return Table(
        f"{suite.name}-official{block.rule.suffix}",
        f"Accuracy (%) on each held-out domain of {captions.data_title(block.data)}, beside single unseeded"
        f" runs of the GA authors' code. Ours: {captions.seeds_text(block)} {captions.selection_text(block)}",
        ["Method", *heads, *heads],
        body,
        "l" + "r" * 2 * len(heads),
        [("", 1), ("Measured here", len(heads)), ("Official code", len(heads))],
        set(range(2, len(body), 2)),
        distinct([*notes, *row_notes(block)]),
        heading="Beside the official runs",
    )


def on_track_table(suite: Suite, panels: Sequence[Panel]) -> Table | None:
    """Set each unfinished run's latest round beside the official runs' range in that round."""
    body: list[list[Cell]] = []
    inside, rules, departures = [], set(), []
    for pair, _ in counterparts(suite, panels):
        for row, target, seed, ours in _unfinished_runs(pair):
            logs = [history for (_, held_out), history in official_runs().items() if held_out == target]
            r = min(len(ours), *map(len, logs)) - 1
            lines = _beside_range(ours[r], [history[r] for history in logs if _is_finite(history[r])])
            rules |= {len(body)} - {0}
            block = pair.block
            departures.append(_departures(pair))
            for index, (name, figures) in enumerate(lines):
                start = [row.title, block.letter(target), seed, r] if index == 0 else [""] * 4
                body.append(cells(*start, name, *(text for text, _ in figures)))
                inside += [within for _, within in figures if within is not None]
    if not body:
        return None
    notes = [
        f"{sum(inside)} of these {len(inside)} figures lie inside their range. A seventh run like six others"
        " falls outside their range with probability 2/7, ties aside, so some figures outside it are no"
        " sign of a fault. The six are of different methods, which drift apart in later rounds.",
        CAUTION + " It is left out of the ranges from then on.",
        *dict.fromkeys(departures),
    ]
    return Table(
        f"{suite.name}-unfinished",
        f"UNFINISHED runs on {captions.data_title(block.data)} in their latest round, counted from 0:"
        " each client's validation scores for its own model and the merged one, and the merged model's on"
        " the target. In brackets is the range of the six official runs with that target. These are not"
        f" results. {captions.protocol_text(block)}",
        ["Method", "Target", "Seed", "Round", "Scored on", *(title for title, _ in _CLIENT_SCORES.values())],
        body,
        "llrrlrrrr",
        rules=rules,
        notes=notes,
        heading="Unfinished runs, beside the official ones",
    )


def _unfinished_runs(pair: Pair) -> Iterator[tuple[Row, str, int, list[Round]]]:
    for row in filter(None, pair.rows):
        for run in pair.block.of(row).query("state in ('unfinished', 'failed')").itertuples():
            if not row.tuning and (rounds := run.stored.folder.history_so_far()):
                yield row, run.target, run.seed, rounds


def _departures(pair: Pair) -> str:
    """Say how a pair's runs depart from the paper's protocol, beyond what the suite asks of them."""
    found = {place: row for place, row in zip(pair.places, pair.rows, strict=True) if row}
    asked = {name for place, row in found.items() for name in pair.panel.matcher.asked(place, row)}
    return pair.differences(asked) if found else ""


def _is_finite(played: Round) -> bool:
    return all(math.isfinite(client.global_loss or 0) for client in played.clients)


def _beside_range(ours: Round, theirs: Sequence[Round]) -> list[tuple[str, list[tuple[str, bool | None]]]]:
    """For each client and the target: our figures with the official range, and whether each lies inside."""

    def figure(value: float | None, others: Sequence[float], style: str) -> tuple[str, bool | None]:
        if value is None or not others:
            return "–", None
        # Theirs were logged to two decimals of a percent and four of a loss.
        within = min(others) <= round(value, 2 if style == ".1f" else 4) <= max(others)
        return f"{value:{style}} ({min(others):{style}} to {max(others):{style}})", within

    lines = []
    for client in ours.clients:
        peers = [peer for played in theirs for peer in played.clients if peer.client == client.client]
        figures = [
            figure(getattr(client, name), [getattr(peer, name) for peer in peers], style)
            for name, (_, style) in _CLIENT_SCORES.items()
        ]
        lines.append((client.client, figures))
    on_target = figure(ours.target_accuracy, [played.target_accuracy or 0 for played in theirs], ".1f")
    return [*lines, ("the target", [("", None), on_target, ("", None), ("", None)])]
