"""What stands under a table: the caveats of its rows, and the runs that it lacks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from feddg_bench.config.recipe import CLIP_BASELINE
from feddg_bench.data.class_words import as_words
from feddg_bench.errors import first_few
from feddg_bench.reporting.sharing import without_folders
from feddg_bench.reporting.tables.table import Hint
from feddg_bench.results.pairing import precisions_of_pairs
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import setting_text
from feddg_bench.store.identity import DataSpec

FROZEN_COUNTED = "These runs counted their frozen layers as traffic, as earlier versions of feddg-bench did."


def distinct(notes: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, notes)))


def caveats(rows: Iterable[Row]) -> list[str]:
    """Explain the daggers and the marks of these rows."""
    notes = []
    for row in rows:
        notes += [*(f"† {part.caveat}" for part in row.parts if part.caveat), *row.mark_notes]
    return distinct(notes)


def clip_notes(rows: Sequence[Row]) -> list[str]:
    """State the texts that rows on CLIP classify by, and point to its baseline if that is missing."""
    on_clip, titles, notes = (
        [row for row in rows if row.spec.settings.has_clip],
        defaultdict(list),
        list[str](),
    )
    for row in (row for row in on_clip if row.spec.data.class_words):
        prompt = "searched" if "prompt" in row.searched else f"“{row.spec.settings.prompt}”"
        titles[prompt].append(row.spec.method.title)
        if has_given_words(row.spec.data):
            notes.append(f"The classes were given the names {first_few(row.spec.data.class_words, 4, '; ')}.")
    if len(titles) == 1:
        notes.append(f"Prompt: {next(iter(titles))}.")
    elif titles:
        texts = (f"{prompt} for {first_few(distinct(own), 4)}" for prompt, own in titles.items())
        notes.append(f"The prompts differ: {'; '.join(texts)}.")
    if on_clip and all(row.spec.method.trains for row in on_clip):
        ending = "." if titles else ", with head=text."
        notes.append(
            Hint(f"The natural baseline for CLIP is missing. Add the recipe {CLIP_BASELINE}{ending}")
        )
    return notes


def has_given_words(data: DataSpec) -> bool:
    return bool(data.class_words) and data.class_words != list(map(as_words, data.classes))


def row_notes(*tables: Results) -> list[str]:
    """The parts' caveats and notes, and remarks on stages, final models and rows of one name."""
    rows = [row for table in tables for row in table.rows]
    remarks = [remark for table in tables for row in table.rows for remark in _remarks(table, row)]
    return distinct(caveats(rows) + clip_notes(rows) + remarks)


def _remarks(table: Results, row: Row) -> Iterator[str]:
    method = row.spec.method
    own = [name for name in method.defaults if name not in ("prompt", *row.searched) and row.is_usual(name)]
    if own:
        yield (
            f"{method.title} has its own defaults:"
            f" {', '.join(setting_text(n, row.settings[n]) for n in own)}."
        )
    # A note states trial 0's settings, which a search replaces.
    searched = {name.rpartition(".")[0] for name in row.searched}
    yield from (part.note for part in row.parts if part.name not in searched)
    if any(summary.exported for summary in table.summaries(row)):
        yield f"{method.title} is scored on the final model that it supplies, under every selection rule."
    if row.like:
        yield like_note(row)
    if row.stage:
        frozen = " Frozen layers are not adapted." if row.spec.settings.freeze else ""
        yield (
            "Test-time stages see unlabelled target images, so they are not pure domain"
            f" generalization.{frozen}"
        )
    if row.is_reference:
        lacks = "federated" if method.trains else "trained"
        yield f"{method.name} is a reference row: it is not {lacks}, and is never bold."
    if row.by_source and table.rule.reads_target:
        yield f"{method.name} takes the ORACLE's best source for each target."
    elif row.by_source:
        yield f"{method.name} is the mean over the sources, each used alone."
    if row.code:
        yield "Rows with a code in brackets have one name, and differ in code, version, files or defaults."
        yield Hint("--where code=CODE chooses one.")


def like_note(row: Row) -> str:
    assert row.like
    return f"{row.title} has no search of its own, and takes the settings chosen for {row.like.recipe}."


def precision_notes(table: Results, pairs: Iterable[tuple[Row, Row]]) -> list[str]:
    """Name each gain whose row and base were not trained in the same precision."""
    notes = []
    for row, base in dict.fromkeys(pairs):
        every = precisions_of_pairs(table, row, base)
        if unlike := [(ours, theirs) for ours, theirs in every if ours != theirs]:
            sides = sorted({" against ".join(" and ".join(sorted(side)) for side in pair) for pair in unlike})
            notes.append(
                f"{row.title} over {base.title}: the two sides ran in different precisions in {len(unlike)}"
                f" of {len(every)} pairs of runs ({'; '.join(sides)})."
            )
    return notes


def gap_notes(table: Results) -> list[str]:
    """List the runs that are missing or have failed."""
    notes, incomplete = [], [row for row in table.rows if table.gaps(row)]
    for row in incomplete:
        reasons = {(run.target, run.seed): run.reason for run in table.of(row).itertuples() if run.reason}
        absent, failed = [], []
        for target, seed in table.gaps(row):
            if reason := reasons.get((target, seed)):
                failed.append(f"{target} seed {seed} ({without_folders(reason).rstrip('.')})")
            else:
                absent.append(f"{target} seed {seed}")
        if absent:
            notes.append(f"Missing from {row.label}: {first_few(absent, 6)}.")
        if failed:
            notes.append(f"Failed in {row.label}: {first_few(failed, 3, '; ')}.")
    if table.trial_count and incomplete:
        notes.append("A tuned cell stays empty until all of its trials have ended.")
    elif (table.runs.state == "unfinished").any():
        notes += ["Unfinished runs give no score.", Hint("The report's --partial shows their rounds so far.")]
    if any(len(table.seeds(row)) > 1 for row in incomplete):
        notes.append(
            "(k/n) marks a mean over k of n seeds. An average uses only seeds that have every target."
        )
    return notes
