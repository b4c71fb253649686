"""A leaderboard's entries in their order, with the comparisons that count."""

import math

from feddg_bench.errors import InputError
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.suites.tracks import find_tracks
from feddg_bench.results.gains import Comparison
from feddg_bench.results.pairing import baseline_rows
from feddg_bench.results.results import Results
from feddg_bench.results.standings import Entry, compared, entries_of, entry_key, mean_ranks


class Board:
    """Filters choose its tracks and the entries that are shown. Ranks and verdicts rest on all entries."""

    def __init__(self, suite: Suite, results: Results, baseline: str | None, margin: float) -> None:
        """`baseline` names a row that the suite doesn't list, to stand in place of the suite's baselines."""
        self.suite, self.margin, whole = suite, margin, results.unfiltered
        tables = {row.key.table for row in results.rows}
        self.tracks = find_tracks(suite, whole.only(row for row in whole.rows if row.key.table in tables))
        self.hides_runs = len(results.runs) < sum(len(track.results.runs) for track in self.tracks)

        keys = {at: entry_key(row) for track in self.tracks for at, row in track.lines.items()}
        entries = entries_of([track.results for track in self.tracks], keys[suite.baseline_place or 0])
        self._lines: dict[int | None, Entry] = {at: entries[key] for at, key in keys.items()}
        self.baseline = self._lines[suite.baseline_place]
        self.equal_baseline = self._lines.get(suite.place_of(suite.equal_baseline))
        if baseline:
            named = {
                entry_key(row) for row in baseline_rows([each.row for each in entries.values()], baseline)
            }
            if len(named) != 1:
                raise InputError(f"The baseline {baseline} must mean one row of {suite.name}.")
            self.baseline, self.equal_baseline = entries[named.pop()], None
        elif suite.equal_baseline and not self.equal_baseline:
            raise InputError(f"{suite.name} measures rows against {suite.equal_baseline}, which has no run.")

        self.ranks = mean_ranks(list(entries.values()))
        shown = set(map(entry_key, results.rows))
        self.entries = sorted((entries[key] for key in entries if key in shown), key=self._order)
        self.absent = [line.name for at, line in suite.measured if at not in self._lines]

        self.bases = {entry: base for entry in entries.values() if (base := self._base_of(entry))}
        further = [
            (entry, base)
            for at, line in suite.measured
            if (entry := self._lines.get(at)) and (base := self._lines.get(suite.place_of(line.over)))
            if base not in (entry, self.bases.get(entry))
        ]
        size = len(self.bases) + len(further)
        gains = {pair: compared(*pair, size, margin) for pair in [*self.bases.items(), *further]}
        self.gains = {e: gain for e in self.entries if e in self.bases and (gain := gains[e, self.bases[e]])}
        self.further_gains = [gain for pair in further if pair[0] in self.entries and (gain := gains[pair])]

    @property
    def shown_gains(self) -> list[Comparison]:
        return [*self.gains.values(), *self.further_gains]

    def is_added(self, entry: Entry) -> bool:
        return entry not in self._lines.values()

    def _base_of(self, entry: Entry) -> Entry | None:
        if entry is self.baseline or entry.row.is_reference:
            return None
        if self.equal_baseline not in (None, entry) and entry.starts_equal:
            return self.equal_baseline
        return self.baseline

    def _order(self, entry: Entry) -> tuple[bool, bool, float]:
        return entry.row.is_reference, bool(entry.row.stage), self.ranks.get(entry, math.inf)
