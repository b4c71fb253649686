"""The tables of gains, and what must be said under any table that shows one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from feddg_bench.errors import first_few
from feddg_bench.reporting import captions, notes
from feddg_bench.reporting.captions import sentences
from feddg_bench.reporting.tables.scores import name_cell
from feddg_bench.reporting.tables.table import Cell, Hint, Table, cells
from feddg_bench.results.gains import Answer, Comparison
from feddg_bench.results.results import Results
from feddg_bench.results.statistics import MOST_SEEDS, NEGLIGIBLE, seeds_needed, smallest_gain, verdict

GAINS_HEADER = ["Method", "Over", "Gain", "Interval", "Verdict", "Won", "Interval", "Verdict"]
GAINS_SPANNERS = [("", 3), ("On these domains", 2), ("On a new domain", 3)]


def gain_cells(gain: Comparison) -> list[Cell]:
    return [
        *_names(gain),
        *cells(f"{gain.here.estimate.mean:+.2f}", interval_text(gain.here), gain.here.verdict),
        *cells(_won(gain.by_domain), interval_text(gain.new_domain), gain.new_domain.verdict),
    ]


def gains_table(table: Results, gains: Sequence[Comparison], brief: bool = False) -> Table:
    """Both answers for each gain. `brief` leaves the protocol to the table above it."""
    body = list(map(gain_cells, gains))
    made = _table(table, gains, "gains", "Gains", correction_text(gains), GAINS_HEADER, body, brief)
    return replace(
        made,
        align="llrrlrrl",
        spanners=GAINS_SPANNERS,
        notes=[*gain_notes(table, gains), *_seed_advice(gains), *made.notes],
    )


def detail_table(table: Results, gains: Sequence[Comparison]) -> Table:
    body = []
    for gain in gains:
        rest = gain.without_each_domain
        spread = f"{rest.min():+.2f} to {rest.max():+.2f}" if len(rest) else "–"
        planning = [f"{_smallest(gain):.2f}", _seeds_text(_needed(gain))] if gain.can_plan_seeds else "––"
        body.append([*_names(gain), *cells(_won(gain.by_seed), _won(gain.by_domain), spread, *planning)])
    header = [
        "Method",
        "Over",
        "Seeds won",
        "Domains won",
        "Less one domain",
        "Smallest gain",
        "Seeds needed",
    ]
    text = (
        "Less one domain is the range of the gain as each domain is left out. These seeds would show a true"
        " gain of the smallest size in four studies of five. At the seeds needed, the interval on these"
        f" domains should be no wider than the margin of {gains[0].here.margin:g}, which decides it."
    )
    return _table(table, gains, "gains-detail", "More on the gains", text, header, body)


def by_target_table(table: Results, gains: Sequence[Comparison]) -> Table:
    body: list[list[Cell]] = []
    rules, answers = set(), []
    for gain in gains:
        rules.add(len(body))
        for target in table.targets:
            if answer := gain.on(target):
                numbers = (
                    f"{answer.estimate.mean:+.2f}",
                    interval_text(answer),
                    _won(gain.cells[target].dropna()),
                )
                body.append([*_names(gain), *cells(table.letter(target), *numbers, answer.verdict)])
                answers.append(answer)
    header = ["Method", "Over", "Target", "Gain", "Interval", "Seeds won", "Verdict"]
    made = _table(table, gains, "gains-by-target", "Gains by target", correction(answers), header, body)
    return replace(made, align="lllrrrl", rules=rules - {0}, notes=[*control_notes(gains), *made.notes])


def _table(
    table: Results,
    gains: Sequence[Comparison],
    name: str,
    subject: str,
    explanation: str,
    header: list[str],
    body: list[list[Cell]],
    brief: bool = False,
) -> Table:
    pairs = [(gain.row, gain.base) for gain in gains]
    compared = {row for pair in pairs for row in pair}
    caption = sentences(
        captions.lead(table),
        f"{subject}, in {table.metric.words} points on {captions.data_title(table.data)}, paired by seed.",
        explanation,
        *([] if brief else [captions.selection_text(table), captions.protocol_text(table)]),
    )
    remarks = notes.caveats(row for row in table.rows if row in compared) + notes.precision_notes(
        table, pairs
    )
    return Table(f"{table.name}-{name}", caption, header, body, "ll".ljust(len(header), "r"), notes=remarks)


def _names(gain: Comparison) -> list[Cell]:
    return [name_cell(gain.row), name_cell(gain.base)]


def _won(gains: Iterable[float]) -> str:
    values = list(gains)
    return f"{sum(value > NEGLIGIBLE for value in values)}/{len(values)}"


def interval_text(answer: Answer, decimals: int = 2) -> str:
    """Write an interval, with more decimals where the rounded ends would give another verdict."""
    if not answer.interval:
        return "–"
    low, high = answer.interval
    enough = (
        n
        for n in count(decimals)
        if verdict((round(low, n), round(high, n)), answer.margin) == answer.verdict
    )
    return "[{:+.{n}f}, {:+.{n}f}]".format(low, high, n=next(enough))


def correction_text(gains: Sequence[Comparison]) -> str:
    """Say what the two answers' intervals and verdicts mean."""
    pooled = [gain.pooled.columns.unique(0) for gain in gains if len(gain.pooled.columns.unique(0)) > 1]
    if not pooled:
        return correction([gain.here for gain in gains])
    titles = notes.distinct(title for own in pooled for title in own)
    return (
        f"{correction([gain.here for gain in gains])} For a new domain, those of {first_few(titles, 6)} are"
        f" pooled, which leaves {_span(gain.new_domain.comparisons for gain in gains)} comparison(s)."
    )


def correction(answers: Sequence[Answer]) -> str:
    sizes = _span(answer.comparisons for answer in answers)
    corrected = "" if sizes == "1" else f", corrected for the study's {sizes} comparisons (Bonferroni)"
    return f"Intervals are 95%{corrected}. Equivalent means within ±{answers[0].margin:g}."


def _span(values: Iterable[float], form: str = "g") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{end:{form}}" for end in (ordered[0], ordered[-1])))


def gain_notes(table: Results, gains: Sequence[Comparison]) -> list[str]:
    """Say what these gains can't tell apart, which rest on one domain, and which runs they cover."""
    return notes.distinct([*control_notes(gains), *carried_notes(gains), *_coverage(table, gains)])


def control_notes(gains: Sequence[Comparison]) -> Iterator[str]:
    recipes = defaultdict(list)
    for row, control in (each for gain in gains for each in gain.absent_controls):
        recipes[row.spec.weighting.title, control].append(row.recipe_with_weighting(control))
    for (title, control), own in recipes.items():
        yield f"Without its control, what {title} adds can't be told apart from what {control} weights would."
        yield Hint(f"Add {first_few(notes.distinct(own), 6)}.")


def carried_notes(gains: Sequence[Comparison]) -> Iterator[str]:
    by_domain = defaultdict(list)
    has_one_base = len({gain.base for gain in gains}) == 1
    for gain in gains:
        if carrier := gain.carried_by:
            data, domain = carrier
            name = gain.row.title if has_one_base else f"{gain.row.title} over {gain.base.title}"
            place = f"{data}'s {domain}" if len(gain.pooled.columns.unique(0)) > 1 else domain
            by_domain[place].append(f"{gain.without_each_domain[carrier]:+.2f} for {name}")
    for place, texts in by_domain.items():
        what = "a gain. Without it, that is" if len(texts) == 1 else "some gains. Without it, they are"
        yield f"One domain, {place}, carries {what} {'; '.join(texts)}."


def _coverage(table: Results, gains: Sequence[Comparison]) -> Iterator[str]:
    for gain in gains:
        targets, seeds = list(gain.cells.columns), {*table.seeds(gain.row), *table.seeds(gain.base)}
        if not (set(targets) <= set(table.targets) and set(gain.by_seed.index) <= seeds):
            yield "Gains cover all of their rows' seeds and targets, also those that are not shown."
        elif len(targets) < len(table.targets):
            yield f"{gain.row.title} over {gain.base.title} covers only {first_few(targets, 4)}."
    if len(counts := {len(gain.by_seed) for gain in gains}) > 1:
        yield f"A gain has the {_span(counts)} seeds that both of its rows have."
    if 1 in counts:
        yield "One seed gives no interval."
    if any(len(gain.by_seed) > 1 and not gain.here.interval for gain in gains):
        yield "Seeds that all give the same gain say nothing of the noise, and give no interval."


def _seed_advice(gains: Sequence[Comparison]) -> Iterator[str]:
    """Plan one further look at the undecided gains, from their spread and the margin alone."""
    if not (open_gains := [g for g in gains if g.here.verdict == "undecided" and g.can_plan_seeds]):
        return
    yield Hint(
        "For the undecided gains on these domains, the present seeds could show"
        f" {_span(map(_smallest, open_gains), '.1f')} points. The margin of {gains[0].here.margin:g} needs"
        f" {_seeds_text(max(map(_needed, open_gains)))} seeds."
    )


def _smallest(gain: Comparison) -> float:
    return smallest_gain(gain.here.estimate, gain.here.comparisons)


def _needed(gain: Comparison) -> int:
    return seeds_needed(gain.here.estimate, gain.here.margin, gain.here.comparisons) or MOST_SEEDS + 1


def _seeds_text(seeds: int) -> str:
    return f"over {MOST_SEEDS:,}" if seeds > MOST_SEEDS else str(seeds)
