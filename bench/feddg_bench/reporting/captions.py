"""What a table's caption says of its data and protocol."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feddg_bench.config.layers import PRESETS, preset_settings
from feddg_bench.data.catalog import KNOWN
from feddg_bench.errors import first_few
from feddg_bench.results.metrics import METRICS
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.selection import SOURCE_VAL, Rule
from feddg_bench.results.typed import setting_text
from feddg_bench.store.identity import OWN_BACKBONE, DataSpec

PRESET_WARNINGS = {
    "demo": "a toy protocol",
    "cpu": "a reduced protocol, not comparable with published figures",
    "probe": "a frozen backbone",
    "clip": "a pretrained CLIP",
}
SEEN_BY_CLIP = "CLIP may have seen these images in its own training."
_BACKBONE_SETTINGS = ("backbone", "pretrained", "weights", "train", "freeze")


def sentences(*texts: str) -> str:
    """Join those that are not empty."""
    return " ".join(filter(None, texts))


def changes(settings: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """The shared settings that differ from a preset's, by name. `copies_text` speaks for `copies`."""
    usual = preset_settings(preset).model_dump(mode="json") if preset in PRESETS else {}
    return {
        name: settings[name]
        for name in sorted(settings)
        if "." not in name and name != "copies" and settings[name] != usual.get(name)
    }


def changes_texts(table: Results) -> list[str]:
    """`name=value` for each change to the preset that all of a table's runs share."""
    untrue = _BACKBONE_SETTINGS if all(row.spec.method.own_backbone for row in table.rows) else ()
    return [
        f"{name}={first_few(value, 6, ',')}"
        if name in ("sources", "val_domains")
        else setting_text(name, value)
        for name, value in changes(table.shared_settings, table.spec.preset).items()
        if name not in untrue
    ]


def short_name(table: Results) -> str:
    """Name a table by its data, its preset and the first of its changes to that."""
    words = [table.data.title, f"{table.spec.preset} preset", first_few(changes_texts(table), 2)]
    if tuning := table.rows[0].tuning:
        words.append(f"{tuning.trials} trial(s){' on one seed' if tuning.search == 'once' else ''}")
    return ", ".join(filter(None, [*words, unfair_rule_mark(table.rule)]))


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


def unusual_data(tables: Iterable[Results]) -> list[str]:
    """A sentence for each data set whose counts are not the published ones."""
    return sorted({f"Data: {title}." for t in tables if (title := data_title(t.data)) != t.data.title})


def seeds_text(*tables: Results) -> str:
    by_row = [table.seeds(row) for table in tables for row in table.rows]
    seeds = sorted(set().union(*by_row))
    if len(seeds) < 2:
        return f"One seed ({seeds[0]}), so no error bars." if seeds else ""
    text = f"Mean ± sample SD over seeds {first_few(seeds, 12)}."
    if any(own != seeds for own in by_row):
        text += (
            " Not every recipe has all of them: a cell with no ± has one, and bold compares equal seeds only."
        )
    return text


def preset_text(preset: str, changed: Sequence[str]) -> str:
    text = f"Preset {preset}"
    if preset in PRESET_WARNINGS:
        text += f" ({PRESET_WARNINGS[preset]})"
    return f"{text} with {', '.join(changed)}" if changed else text


def protocol_text(table: Results) -> str:
    """Name the preset, the changes to it, the backbone, the precisions and the data of a table."""
    data = table.data
    text = f"{preset_text(table.spec.preset, changes_texts(table))}; {_backbone_text(table)}"
    if precisions := {used.precision for used in table.environments(*table.rows)}:
        text += f", {' and '.join(sorted(precisions))}"
    text += f"; {data.split} split of data {data.fingerprint[:8]}"
    if data.skipped:
        text += f", {data.skipped} unreadable image(s) skipped"
    return sentences(
        f"{text}.",
        copies_text(table),
        SEEN_BY_CLIP if table.spec.settings.has_clip else "",
        tuning_text(table),
        "The data names its own clients." if data.natural_clients else "",
        fixed_split_text(data),
    )


def _backbone_text(table: Results) -> str:
    own = [row.spec.method.own_backbone for row in table.rows]
    if all(own):
        return "each row has its own backbone"
    text = table.spec.settings.backbone
    if code := table.spec.backbone_code:
        text += f" (the user's own code, {code[:8]})"
    return f"{text} except in rows marked {OWN_BACKBONE}" if any(own) else text


def copies_text(table: Results) -> str:
    """Count the held-out images that have an exact copy among those trained on, if there are any."""
    runs = [summary.copies for summary in table.summaries(*table.rows) if summary.copies]
    counts = {
        f"image(s) of the target {name}": [run.targets[name] for run in runs if name in run.targets]
        for name in table.targets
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
    fate = "are not scored" if table.spec.settings.copies == "skip" else "ARE SCORED"
    return f"Exact copies of training images {fate}: {first_few(texts, 8)} in a run."


def tuning_text(table: Results) -> str:
    if not (tuning := table.rows[0].tuning):
        return ""
    score = "source validation" if tuning.rule == SOURCE_VAL.name else "the validation domain"
    return f"Tuned: {budget_text(table.rows)}, chosen by {score}."


def budget_text(rows: Sequence[Row]) -> str:
    """Say how many trials these tuned rows had, and on which seeds."""
    tuning = rows[0].tuning
    assert tuning
    who = "every row that is not like another" if any(row.like for row in rows) else "every row"
    where = "each target on one further seed" if tuning.search == "once" else "each target and seed"
    return f"{who} has {tuning.trials} trial(s) for {where}"


def seconds_text(table: Results, rows: Sequence[Row]) -> str:
    """Say where the seconds were measured, and warn if that was not the same for all."""
    used = table.environments(*rows)
    used += [adapted.environment for row in rows for adapted in table.done(row).adapted if adapted]
    places = sorted({f"{one.device} with {one.threads} thread(s)" for one in used})
    text = f"Seconds are wall-clock, on {' and '.join(places)}."
    if len(places) > 1 or len({(one.precision, one.compiled) for one in used}) > 1:
        text += (
            " The runs differ in device, threads, precision or compilation, so don't compare their seconds."
        )
    return text


def selection_text(*tables: Results) -> str:
    """Say how the round was chosen, and by which metric."""
    metrics = dict.fromkeys(METRICS[row.spec.settings.metric].words for t in tables for row in t.rows)
    return f"Selection: {tables[0].rule.description.format(' or '.join(metrics))}."


def unfair_rule_mark(rule: Rule) -> str:
    """The words that lead a caption if the rule has read the target."""
    return f"{rule.name.upper()} selection" if rule.reads_target else ""


def lead(table: Results) -> str:
    """The sentence that opens a caption, if any must."""
    return f"{mark}." if (mark := unfair_rule_mark(table.rule)) else ""
