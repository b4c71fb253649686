"""What a reader must know beside the numbers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feddg_bench.analysis.metrics import METRICS
from feddg_bench.analysis.pairing import unlike_precisions
from feddg_bench.analysis.queries import setting_text
from feddg_bench.analysis.results import Group, Row
from feddg_bench.analysis.selection import SOURCE_VAL, Rule
from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.config.recipe import CLIP_BASELINE
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.class_words import as_words
from feddg_bench.errors import first_few
from feddg_bench.reporting.sharing import without_folders
from feddg_bench.store.identity import OWN_BACKBONE, DataSpec

FROZEN_COUNTED = "Release 1 made these runs, and counted their frozen layers as traffic."
PRESET_WARNINGS = {
    "demo": "a toy protocol",
    "cpu": "a reduced protocol, not comparable with published figures",
    "probe": "a frozen backbone, not the GA paper's protocol",
    "clip": "a pretrained CLIP, not the GA paper's protocol",
}
COPIES_SCORED = "This protocol also scores exact copies of training images (copies=score)."
SEEN_BY_CLIP = "CLIP may have seen these images in its own training."
_BACKBONE_SETTINGS = ("backbone", "pretrained", "weights", "train", "freeze")


def changes(settings: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """The shared settings that differ from a preset's, by name. `copies_text` speaks for `copies`."""
    usual = preset_settings(preset).model_dump(mode="json") if preset in PRESETS else {}
    return {
        name: settings[name]
        for name in sorted(settings)
        if "." not in name and name != "copies" and settings[name] != usual.get(name)
    }


def changes_texts(group: Group) -> list[str]:
    """`name=value` for each change to the preset that all of a table's runs share."""
    untrue = _BACKBONE_SETTINGS if all(row.spec.method.own_backbone for row in group.rows) else ()
    return [
        f"{name}={first_few(value, 6, ',')}"
        if name in ("sources", "val_domains")
        else setting_text(name, value)
        for name, value in changes(group.shared_settings, group.spec.preset).items()
        if name not in untrue
    ]


def short_name(group: Group) -> str:
    """Name a table by its data, its preset and the first of its changes to that."""
    tuned = [f"{group.trials} trial(s)"] * bool(group.trials)
    words = [group.data.title, f"{group.spec.preset} preset", first_few(changes_texts(group), 2), *tuned]
    return ", ".join(filter(None, [*words, unfair_rule_mark(group.rule)]))


def fixed_split_text(data: DataSpec) -> str:
    """Name the roles that a fixed split gives, if the data has one."""
    if not data.fixed_targets:
        return ""
    sources = [
        domain for domain in data.domains if domain not in (*data.fixed_validation, *data.fixed_targets)
    ]
    validation = "".join(f", validates on {domain}" for domain in data.fixed_validation)
    (target,) = data.fixed_targets
    return f"The fixed split trains on {first_few(sources, 4)}{validation}, and tests on {target}."


def data_title(data: DataSpec) -> str:
    """A data set's title, with its counts if they are not those that were published under that name."""
    if data.class_subset or not (known := KNOWN.get(data.name)):
        return data.title
    totals = [sum(domain.counts[edition] for domain in known.domains) for edition in (0, -1)]
    counts: dict[str, tuple[int, list[int]]] = {
        "images": (data.images, [*totals, known.total or totals[0]]),
        "classes": (len(data.classes), [known.class_count]),
        "domains": (len(data.domains), [len(known.domains)]),
    }
    unusual = [
        f"{ours:,} {kind}, not the published {usual[0]:,}"
        for kind, (ours, usual) in counts.items()
        if ours not in usual
    ]
    return f"{data.title} ({'; '.join(unusual)})" if unusual else data.title


def unusual_data(groups: Iterable[Group]) -> list[str]:
    """A sentence for each data set whose counts are not the published ones."""
    return sorted({f"Data: {title}." for g in groups if (title := data_title(g.data)) != g.data.title})


def seeds_text(rows: Sequence[Row]) -> str:
    seeds = sorted({seed for row in rows for seed in row.seeds})
    if len(seeds) < 2:
        return f"One seed ({seeds[0]}), so no error bars." if seeds else ""
    text = f"Mean ± sample SD over seeds {first_few(seeds, 12)}."
    if any(row.seeds != seeds for row in rows):
        text += (
            " Not every recipe has all of them: a cell with no ± has one, and bold compares equal seeds only."
        )
    return text


def protocol_text(group: Group) -> str:
    """Name the preset, the changes to it, the backbone, the precisions and the data of a table."""
    data, preset, changed = group.data, group.spec.preset, ", ".join(changes_texts(group))
    skipped = f", {data.skipped} unreadable image(s) skipped" if data.skipped else ""
    precisions = {used.precision for row in group.rows for used in row.training_environments}
    return (
        f"Preset {preset}"
        + (f" ({PRESET_WARNINGS[preset]})" if preset in PRESET_WARNINGS else "")
        + (f" with {changed}" if changed else "")
        + f"; {backbone_text(group)}"
        + (f", {' and '.join(sorted(precisions))}" if precisions else "")
        + f"; {data.split} split of data {data.fingerprint[:8]}{skipped}."
        + f" {copies_text(group)}".rstrip()
        + f" {SEEN_BY_CLIP}" * group.spec.settings.has_clip
        + tuning_text(group)
        + " The data names its own clients." * bool(data.natural_clients)
        + f" {fixed_split_text(data)}".rstrip()
    )


def backbone_text(group: Group) -> str:
    """Name the backbone that a table's rows ran on."""
    own = [row.spec.method.own_backbone for row in group.rows]
    if all(own):
        return "each row has its own backbone"
    code = f" (the user's own code, {code[:8]})" if (code := group.spec.backbone_code) else ""
    return (
        group.spec.settings.backbone + code + (f" except in rows marked {OWN_BACKBONE}" if any(own) else "")
    )


def copies_text(group: Group) -> str:
    """Count the held-out images that have an exact copy among those trained on, if there are any."""
    runs = [summary.copies for row in group.rows for summary in row.summaries if summary.copies]
    counts = {
        f"image(s) of the target {name}": [run.targets[name] for run in runs if name in run.targets]
        for name in group.targets
    }
    counts["validation image(s)"] = [run.validation for run in runs]
    counts["in-domain test image(s)"] = [run.in_domain_test for run in runs]
    texts = [
        f"{min(own):,}{f' to {max(own):,}' if max(own) > min(own) else ''} {what}"
        for what, own in counts.items()
        if any(own)
    ]
    if not texts:
        return ""
    fate = "are not scored" if group.spec.settings.copies == "skip" else "ARE SCORED (copies=score)"
    return f"Exact copies of training images {fate}: {first_few(texts, 8)} in a run."


def tuning_text(group: Group) -> str:
    """State the budget of a tuned table."""
    if not (tuning := group.rows[0].recipe.tuning):
        return ""
    score = "source validation" if tuning.rule == SOURCE_VAL.name else "the validation domain"
    return f" Tuned: every row has {tuning.trials} trial(s) for each target and seed, chosen by {score}."


def seconds_text(rows: Sequence[Row]) -> str:
    """Say where the seconds were measured, and warn if that was not the same for all."""
    used = [environment for row in rows for environment in row.training_environments]
    used += [entry.adapted.environment for row in rows for entry in row.entries.values() if entry.adapted]
    places = sorted({f"{one.device} with {one.threads} thread(s)" for one in used})
    text = f"Seconds are wall-clock, on {' and '.join(places)}."
    if len(places) > 1 or len({(one.precision, one.compiled) for one in used}) > 1:
        text += (
            " The runs differ in device, threads, precision or compilation, so don't compare their seconds."
        )
    return text


def selection_text(rule: Rule, *groups: Group) -> str:
    """Say how the round was chosen, and by which metric in these tables."""
    metrics = dict.fromkeys(METRICS[group.spec.settings.metric].words for group in groups)
    return f"Selection: {rule.description.format(' or '.join(metrics) or 'score')}."


def unfair_rule_mark(rule: Rule) -> str:
    """The words that lead a caption if the rule has read the target."""
    return f"{rule.name.upper()} selection" if rule.reads_target else ""


def caveats(rows: Iterable[Row]) -> list[str]:
    """Explain the daggers and the marks of these rows."""
    notes = []
    for row in rows:
        notes += [*(f"† {part.caveat}" for part in row.parts if part.caveat), *row.mark_notes]
    return list(dict.fromkeys(notes))


def clip_notes(rows: Sequence[Row]) -> list[str]:
    """State the texts that rows on CLIP classify by, and point to its baseline if that is missing."""
    on_clip, titles, notes = [row for row in rows if row.spec.settings.has_clip], defaultdict(list), []
    for row in (row for row in on_clip if row.spec.data.class_words):
        prompt = "searched" if "prompt" in row.recipe.searched else f"“{row.spec.settings.prompt}”"
        titles[prompt].append(row.spec.method.title)
        if has_given_words(row.spec.data):
            notes.append(f"The classes were given the names {first_few(row.spec.data.class_words, 4, '; ')}.")
    if len(titles) == 1:
        notes.append(f"Prompt: {next(iter(titles))}.")
    elif titles:
        texts = (f"{prompt} for {first_few(list(dict.fromkeys(own)), 4)}" for prompt, own in titles.items())
        notes.append(f"The prompts differ: {'; '.join(texts)}.")
    if on_clip and all(row.spec.method.trains for row in on_clip):
        notes.append(
            f"The natural baseline for CLIP is missing. Add the recipe {CLIP_BASELINE}"
            + ("." if titles else ", with head=text.")
        )
    return notes


def has_given_words(data: DataSpec) -> bool:
    return bool(data.class_words) and data.class_words != list(map(as_words, data.classes))


def _own_defaults_notes(row: Row) -> list[str]:
    recipe = row.recipe
    names = [name for name in row.spec.method.defaults if name not in ("prompt", *recipe.searched)]
    texts = [setting_text(name, recipe.settings[name]) for name in names if recipe.has_own_default(name)]
    return [f"{row.spec.method.title} has its own defaults: {', '.join(texts)}."] if texts else []


def row_notes(rows: Sequence[Row]) -> list[str]:
    """The parts' caveats and notes, and remarks on stages, final models and rows of one name."""
    notes = caveats(rows) + clip_notes(rows)
    for row in rows:
        notes += _own_defaults_notes(row)
        # A note states trial 0's settings, which a search replaces.
        searched = {name.rpartition(".")[0] for name in row.recipe.searched}
        notes += [part.note for part in row.parts if part.note and part.name not in searched]
        if any(summary.exported for summary in row.summaries):
            notes.append(
                f"{row.spec.method.title} is scored on the final model that it supplies, under every"
                " selection rule."
            )
        if row.stage:
            frozen = " Frozen layers are not adapted." if row.spec.settings.freeze else ""
            notes.append(
                "Test-time stages see unlabelled target images, so they are not pure domain"
                f" generalization.{frozen}"
            )
        if row.is_reference:
            lacks = "federated" if row.spec.method.trains else "trained"
            notes.append(f"{row.spec.method.name} is a reference row: it is not {lacks}, and is never bold.")
        if row.spec.source:
            notes.append(
                f"{row.spec.method.name} takes the ORACLE's best source for each target."
                if row.rule.reads_target
                else f"{row.spec.method.name} is the mean over the sources, each used alone."
                " The CSV has each."
            )
        if row.code:
            notes.append(
                "Rows with a code in brackets have one name but differ in their code, version, files or"
                " defaults. --where code=CODE chooses one."
            )
    return list(dict.fromkeys(notes))


def precision_notes(pairs: Iterable[tuple[Row, Row]]) -> list[str]:
    """Name each gain whose row and base were not trained in the same precision."""
    notes = []
    for row, base in dict.fromkeys(pairs):
        if unlike := unlike_precisions(row, base):
            sides = sorted({" against ".join(" and ".join(sorted(side)) for side in pair) for pair in unlike})
            notes.append(
                f"{row.title} over {base.title}: the two sides ran in different precisions in {len(unlike)}"
                f" of {len(row.picks.keys() & base.picks.keys())} pairs of runs ({'; '.join(sides)})."
            )
    return notes


def absence(row: Row, targets: Iterable[str]) -> str:
    """The word for a cell with no score."""
    unfinished = [entry for (target, _), entry in row.entries.items() if target in targets and not entry.done]
    return "failed" if any(entry.folder.failure() for entry in unfinished) else "missing"


def gap_notes(group: Group, rows: Sequence[Row]) -> list[str]:
    """List the runs that are missing or have failed."""
    notes, begun = [], False
    for row in rows:
        absent, failed = [], []
        for target, seed in group.gaps(row):
            entry = row.entries.get((target, seed))
            if reason := entry and entry.folder.failure():
                failed.append(f"{target} seed {seed} ({without_folders(reason).rstrip('.')})")
            else:
                absent.append(f"{target} seed {seed}")
            begun = begun or bool(entry and not entry.summary and entry.folder.rounds_done())
        notes += [f"Missing from {row.label}: {first_few(absent, 6)}."] if absent else []
        notes += [f"Failed in {row.label}: {first_few(failed, 3, '; ')}."] if failed else []
    if group.trials and notes:
        notes.append("A tuned cell stays empty until all of its trials have ended.")
    elif begun:
        notes.append("Unfinished runs give no score. The report's --partial shows their rounds so far.")
    if any(len(row.seeds) > 1 and group.gaps(row) for row in rows):
        notes.append(
            "(k/n) marks a mean over k of n seeds. An average uses only seeds that have every target."
        )
    return notes
