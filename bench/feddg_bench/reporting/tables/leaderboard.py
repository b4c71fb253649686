"""A leaderboard's table, and that of its further comparisons."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from feddg_bench.errors import first_few
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.captions import sentences
from feddg_bench.reporting.suites.board import Board
from feddg_bench.reporting.suites.tracks import Track
from feddg_bench.reporting.tables.gains import (
    GAINS_HEADER,
    GAINS_SPANNERS,
    carried_notes,
    correction,
    gain_cells,
    interval_text,
)
from feddg_bench.reporting.tables.scores import mark_best, score_cell
from feddg_bench.reporting.tables.table import Cell, Table, cells, size_text
from feddg_bench.results.standings import Entry

ADDED = "*"
_SAID_OTHERWISE = "backbone=", "local_epochs=none"


def leaderboard_table(board: Board) -> Table:
    suite, entries = board.suite, board.entries
    by_track = [_score_cells(board, track) for track in board.tracks]
    body = [
        [
            _name_cell(board, entry),
            *(column[entry] for column in by_track),
            Cell(f"{board.ranks[entry]:.1f}" if entry in board.ranks else "–"),
            *_gain_cells(board, entry),
            Cell("–" if entry.scores is None or entry.row.is_reference else size_text(entry.traffic)),
        ]
        for entry in entries
    ]
    titles = groupby(track.results.data.title for track in board.tracks)
    spanners = [
        ("", 1),
        *((title, len(list(own))) for title, own in titles),
        ("", 3),
        ("Verdict on", 2),
        ("", 1),
    ]
    backbones = [track.backbone for track in board.tracks]
    kinds = [(entry.row.is_reference, bool(entry.row.stage)) for entry in entries]
    return Table(
        suite.name + board.tracks[0].results.rule.suffix + board.tracks[0].results.metric.suffix,
        sentences(captions.lead(board.tracks[0].results), suite.caption, _protocol(board)),
        ["Method", *backbones, "Rank", "Gain", "Over", "these domains", "a new one", "Traffic"],
        body,
        "l" + "r" * len(backbones) + "rrlllr",
        spanners,
        rules={place for place, (above, own) in enumerate(pairwise(kinds), 1) if above != own},
        notes=notes.distinct(_notes(board)),
        heading=suite.heading,
        leading=True,
        environment=suite.environment,
        label=suite.label,
        drawn_rules=True,
    )


def further_gains_table(board: Board) -> Table | None:
    if not (gains := board.further_gains):
        return None
    return Table(
        f"{board.suite.name}-further-gains",
        sentences(
            captions.lead(board.tracks[0].results), "The leaderboard's further comparisons.", gain_text(board)
        ),
        GAINS_HEADER,
        list(map(gain_cells, gains)),
        "llrrlrrl",
        GAINS_SPANNERS,
        notes=[*carried_notes(gains), *notes.caveats(row for gain in gains for row in (gain.row, gain.base))],
        heading="Further comparisons",
        leading=True,
    )


def gain_text(board: Board) -> str:
    """Say what a gain is the mean of, and what its intervals mean."""
    gains = board.shown_gains
    domains = f"A gain is the mean over {len(gains[0].by_domain)} held-out domain(s), paired by seed."
    has_twins = len(board.tracks) > len({track.results.data.title for track in board.tracks})
    twins = "A domain counts once, with the mean of its backbones." if has_twins else ""
    return sentences(domains, twins, correction([gain.here for gain in gains]))


def base_text(board: Board) -> str:
    if not board.equal_baseline:
        return f"Gains are over {board.baseline.row.title}."
    return (
        f"A row that starts from equal weights is measured against {board.equal_baseline.row.title}, and any"
        f" other against {board.baseline.row.title}."
    )


def _name_cell(board: Board, entry: Entry) -> Cell:
    mark = f" {ADDED}" if board.is_added(entry) else ""
    return Cell(entry.row.title + mark, typed=entry.row.label + entry.row.dagger + mark)


def _score_cells(board: Board, track: Track) -> dict[Entry, Cell]:
    table, style = track.results, board.suite.style
    column = {row: score_cell(table, row, style=style) for row in table.rows}
    mark_best(table, column, style)
    return {
        entry: column[entry.rows[table]] if table in entry.rows else Cell("missing")
        for entry in board.entries
    }


def _gain_cells(board: Board, entry: Entry) -> list[Cell]:
    if not (gain := board.gains.get(entry)):
        return cells("–" if entry in board.bases else "", "", "", "")
    decimals = board.suite.decimals
    interval = f" {interval_text(gain.here, decimals)}" if gain.here.interval else ""
    return [
        Cell(f"{gain.here.estimate.mean:+.{decimals}f}{interval}"),
        Cell(gain.base.title, typed=gain.base.label),
        *cells(gain.here.verdict, gain.new_domain.verdict),
    ]


def _protocol(board: Board) -> str:
    tables = [track.results for track in board.tracks]
    first = tables[0]
    changes = [text for text in captions.changes_texts(first) if not text.startswith(_SAID_OTHERWISE)]
    seeds = first.seeds(board.baseline.rows.get(first, first.rows[0]))
    spread = {"sd": " ± sample SD", "se": " ± standard error", "none": ""}[board.suite.spread]
    return sentences(
        f"Target {first.metric.words} (%), as the mean{spread} over {len(seeds)} seed(s) of the mean over the"
        " held-out domains.",
        f"{captions.preset_text(first.spec.preset, changes)}.",
        captions.tuning_text(first),
        captions.selection_text(*tables),
    )


def _notes(board: Board) -> Iterator[str]:
    tables = [track.results for track in board.tracks]
    yield f"Rank is the mean of the ranks among {len(board.ranks)} rows, on each target with each backbone."
    if board.gains:
        yield sentences(base_text(board), gain_text(board))
    yield "Traffic is sent up and down in one run, summed over the clients."
    names = {track.backbone: track.results.spec.settings.backbone for track in board.tracks}
    yield from (f"{name} is {backbone}." for name, backbone in names.items() if name != backbone)
    if any(map(board.is_added, board.entries)):
        yield f"{ADDED} is an added row."
    if any(entry.scores is None for entry in board.entries):
        yield "A row that lacks a run has no rank and no gain."
    if board.absent:
        yield f"There is no run of {first_few(board.absent, 6)}."
    if board.hides_runs:
        yield "Every figure covers all rows, seeds and targets, whatever was filtered."
    yield from carried_notes([gain for entry, gain in board.gains.items() if board.is_added(entry)])
    shown = [
        table.only(rows)
        for table in tables
        if (rows := [e.rows[table] for e in board.entries if table in e.rows])
    ]
    yield from notes.row_notes(*shown)
    yield from captions.unusual_data(tables)
    for track in board.tracks:
        table = track.results
        if len(table.targets) < len(table.spec.possible_targets):
            yield f"{table.data.title} has only the target(s) {first_few(table.targets, 6)}."
        if copies := captions.copies_text(table):
            yield f"{table.data.title}: {copies}"
        yield from (f"{table.data.title} with {track.backbone}: {note}" for note in notes.gap_notes(table))
