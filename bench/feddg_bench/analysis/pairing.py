"""Which rows are compared, and what their paired seeds show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.statistics import (
    ALPHA,
    MOST_SEEDS,
    NEGLIGIBLE,
    Gain,
    holm,
    paired_gain,
    seeds_needed,
)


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


def gain_over(group: Group, row: Row, base: Row, target: str | None = None) -> Gain | None:
    """The gain over the seeds that both rows have, or None if they share none."""
    ours, theirs = group.scores(row, target), group.scores(base, target)
    differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    return paired_gain(differences) if differences else None


def compare(group: Group, baseline: str | None, targets: Sequence[str | None] = (None,)) -> list[Comparison]:
    """Compare each row with the baseline, or else with its controls. Holm's correction covers them all."""
    pairs = _with_baseline(group, baseline) if baseline else [*_with_untrained(group), *_with_controls(group)]
    cases = [(row, base, target) for row, base in pairs for target in targets]
    gains = [(case, gain) for case in cases if (gain := gain_over(group, *case))]
    p_values = [gain.p for _, gain in gains if gain.p is not None]
    corrected = iter(holm(p_values))
    return [
        Comparison(*case, gain, None if gain.p is None else next(corrected), len(p_values))
        for case, gain in gains
    ]


def baseline_rows(group: Group, baseline: str) -> list[Row]:
    """The rows that a typed baseline means. Those stored under just that name come before other rates."""
    rows = [row for row in group.rows if row.label == baseline.strip()]
    rows = rows or [row for row in group.rows if any(each.answers_to(baseline) for each in row.recipes)]
    if len(rows) > 1:
        return [row for row in rows if any(not each.unnamed_by(baseline) for each in row.recipes)] or rows
    return rows


def unlike_precisions(row: Row, base: Row) -> list[tuple[set[str], set[str]]]:
    """The precisions of each pair of runs whose two sides were not trained in the same."""
    pairs = [(row.entries[c].precisions, base.entries[c].precisions) for c in row.picks if c in base.picks]
    return [(ours, theirs) for ours, theirs in pairs if ours != theirs]


def _with_baseline(group: Group, baseline: str) -> Iterator[tuple[Row, Row]]:
    """Where the baseline ran at several rates, a row is paired with the one at its own, if there is one."""
    bases = baseline_rows(group, baseline)
    for row in group.rows:
        alike = [base for base in bases if base.recipe.key.optimizer == row.recipe.key.optimizer]
        yield from ((row, base) for base in alike or bases if base is not row)


def _with_untrained(group: Group) -> Iterator[tuple[Row, Row]]:
    """Pair each federated row with the untrained model, where possible under the same prompt."""
    bases = [row for row in group.rows if not (row.spec.method.trains or row.stage)]
    for row in group.federated if bases else []:
        yield row, min(bases, key=lambda base: base.spec.settings.prompt != row.spec.settings.prompt)


def _with_controls(group: Group) -> Iterator[tuple[Row, Row]]:
    """Pair the rows that differ only in their weighting, where one weighting names the other its control."""
    families = defaultdict(list)
    for row in group.rows:
        families[row.family].append(row)
    for row in group.rows:
        for base in families[row.family]:
            if base is not row and base.spec.weighting.name in row.spec.weighting.controls:
                yield row, base
