"""Which rows are compared, and what their paired seeds show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.statistics import (
    ALPHA,
    MOST_SEEDS,
    NEGLIGIBLE,
    Gain,
    holm,
    paired_gain,
    seeds_needed,
)
from feddg_bench.results.typed import asked_settings, means_row


@dataclass(frozen=True)
class Comparison:
    """A row's gain over its base, on one target or on the average of all."""

    row: Row
    base: Row
    target: str | None
    gain: Gain
    corrected_p: float | None
    tests: int
    """The number of tests that its p-value was corrected for."""

    @property
    def verdict(self) -> str:
        gain = self.gain
        if gain.pairs == 1:
            return "one seed can't decide"
        if self.corrected_p is None or gain.sd is None:
            return "no difference" if abs(gain.mean) < NEGLIGIBLE else "can't decide: the pairs don't vary"
        if self.corrected_p < ALPHA:
            return "better" if gain.mean > 0 else "worse"
        needed = seeds_needed(gain.mean, gain.sd, ALPHA / self.tests)
        if needed is None:
            return f"can't decide; nor would {MOST_SEEDS} seeds"
        return f"can't decide; about {max(needed, gain.pairs + 1)} seeds would"


def gain_over(table: Results, row: Row, base: Row, target: str | None = None) -> Gain | None:
    """The gain over the seeds that both rows have, or None if they share none."""
    differences = (table.scores(row, target) - table.scores(base, target)).dropna()
    return paired_gain(differences.tolist()) if len(differences) else None


def compare(
    table: Results, baseline: str | None, targets: Sequence[str | None] = (None,)
) -> list[Comparison]:
    """Compare each row with the baseline, or else with its own bases. Holm's correction covers them all."""
    if baseline:
        pairs = list(_with_baseline(table, baseline))
    else:
        pairs = list(dict.fromkeys([*_with_untrained(table), *_with_controls(table), *_with_less(table)]))
    cases = [(row, base, target) for row, base in pairs for target in targets]
    gains = [(case, gain) for case in cases if (gain := gain_over(table, *case))]
    p_values = [gain.p for _, gain in gains if gain.p is not None]
    corrected = iter(holm(p_values))
    return [
        Comparison(*case, gain, None if gain.p is None else next(corrected), len(p_values))
        for case, gain in gains
    ]


def baseline_rows(table: Results, baseline: str) -> list[Row]:
    """The rows that a typed baseline means. Those stored under just that name come before other rates."""
    rows = [row for row in table.rows if row.label == baseline.strip()]
    rows = rows or [row for row in table.rows if means_row(baseline, row)]
    exact = [row for row in rows if row.labelled <= (asked_settings(baseline, row) or {}).keys()]
    return exact if len(rows) > 1 and exact else rows


def precisions_of_pairs(table: Results, row: Row, base: Row) -> list[tuple[set[str], set[str]]]:
    """For each pair of finished runs, the precisions that its two sides were trained in."""
    ours, theirs = (
        {
            (run.target, run.seed): {used.precision for used in run.summary.environments}
            for run in table.done(side).itertuples()
        }
        for side in (row, base)
    )
    return [(ours[cell], theirs[cell]) for cell in ours if cell in theirs]


def _with_baseline(table: Results, baseline: str) -> Iterator[tuple[Row, Row]]:
    """Where the baseline ran at several rates, a row is paired with the one at its own, if there is one."""
    bases = baseline_rows(table, baseline)
    for row in table.rows:
        alike = [base for base in bases if base.key.own_settings == row.key.own_settings]
        yield from ((row, base) for base in alike or bases if base is not row)


def _with_untrained(table: Results) -> Iterator[tuple[Row, Row]]:
    """Pair each federated row with the untrained model, where possible under the same prompt."""
    bases = [row for row in table.rows if not (row.spec.method.trains or row.stage)]
    for row in table.federated if bases else []:
        yield row, min(bases, key=lambda base: base.spec.settings.prompt != row.spec.settings.prompt)


def _with_controls(table: Results) -> Iterator[tuple[Row, Row]]:
    """Pair the rows that differ only in their weighting, where one weighting names the other its control."""
    families = defaultdict(list)
    for row in table.rows:
        families[row.family].append(row)
    for row in table.rows:
        for base in families[row.family]:
            if base is not row and base.spec.weighting.name in row.spec.weighting.controls:
                yield row, base


def _with_less(table: Results) -> Iterator[tuple[Row, Row]]:
    """Pair a stack, or a row of `--with`, with the same recipe without the added part."""
    for row in (row for row in table.rows if row.added or row.spec.method.members):
        yield from ((row, base) for base in table.rows if row.extends(base))
