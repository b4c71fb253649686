"""Which rows are compared."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row, RowKey
from feddg_bench.results.typed import asked_settings, means_row

Pair = tuple[Row, Row]
"""A row, and the base that its gain is over."""


def pairs_among(rows: Iterable[Row], baselines: Collection[RowKey]) -> Iterator[Pair]:
    """Pair each row with the baseline of its table. If that has none, pair it with its own bases."""
    tables = defaultdict(list)
    for row in rows:
        tables[row.key.table].append(row)
    for table in tables.values():
        if bases := [row for row in table if row.key in baselines]:
            yield from _with_baseline(table, bases)
        else:
            for kind in (_with_untrained, _with_controls, _with_less, _with_leaders):
                yield from kind(table)


def baseline_rows(rows: Sequence[Row], baseline: str) -> list[Row]:
    """The rows that a typed baseline means. Those stored under just that name come before other rates."""
    tables = defaultdict(list)
    for row in (row for row in rows if row.label == baseline.strip() or means_row(baseline, row)):
        tables[row.key.table].append(row)
    return [row for table in tables.values() for row in _nearest(table, baseline)]


def _nearest(rows: list[Row], baseline: str) -> list[Row]:
    rows = [row for row in rows if row.label == baseline.strip()] or rows
    if len(rows) == 1:
        return rows
    return [row for row in rows if row.labelled <= (asked_settings(baseline, row) or {}).keys()] or rows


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


def _with_baseline(rows: Sequence[Row], bases: Sequence[Row]) -> Iterator[Pair]:
    """Where the baseline ran at several rates, a row is paired with the one at its own, if there is one."""
    for row in rows:
        alike = [base for base in bases if base.key.own_settings == row.key.own_settings]
        yield from ((row, base) for base in alike or bases if base is not row)


def _with_untrained(rows: Sequence[Row]) -> Iterator[Pair]:
    """Pair each federated row with the untrained model, where possible under the same prompt."""
    bases = [row for row in rows if not (row.spec.method.trains or row.stage)]
    for row in (row for row in rows if bases and not row.is_reference):
        yield row, min(bases, key=lambda base: base.spec.settings.prompt != row.spec.settings.prompt)


def _with_controls(rows: Sequence[Row]) -> Iterator[Pair]:
    """Pair the rows that differ only in their weighting, where one weighting names the other its control."""
    families = defaultdict(list)
    for row in rows:
        families[row.family].append(row)
    for row in rows:
        for base in families[row.family]:
            if base is not row and base.spec.weighting.name in row.spec.weighting.controls:
                yield row, base


def _with_less(rows: Sequence[Row]) -> Iterator[Pair]:
    """Pair a stack, or a row of `--with`, with the same recipe without the added part."""
    for row in (row for row in rows if row.added or row.spec.method.members):
        yield from ((row, base) for base in rows if not (row.like or base.like) and row.extends(base))


def _with_leaders(rows: Sequence[Row]) -> Iterator[Pair]:
    """Pair a row with the one whose chosen settings it takes."""
    for row in (row for row in rows if row.like):
        yield from ((row, base) for base in rows if row.is_like(base))
