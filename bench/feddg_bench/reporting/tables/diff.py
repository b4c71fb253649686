"""How two runs differ."""

from collections.abc import Mapping
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError
from feddg_bench.reporting.tables.table import Table, cells, size_text
from feddg_bench.results.metrics import by_class
from feddg_bench.results.trials import may_show_target
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.records import Record, Round
from feddg_bench.store.runs import RunFolder


class _Side(NamedTuple):
    spec: RunSpec
    record: Record | None
    rounds: list[Round]
    shows_target: bool


def diff_tables(first: RunFolder, second: RunFolder) -> list[Table]:
    """Compare two runs, finished or not. They are A and B."""
    a, b = _read(first), _read(second)
    runs = [
        cells(
            letter,
            folder.id,
            side.spec,
            "finished" if side.record else f"unfinished, {len(side.rounds)} round(s)",
        )
        for letter, folder, side in (("A", first, a), ("B", second, b))
    ]
    tables, alike = [], []
    for title, facts in {"Settings": _settings, "Code": _code, "Environment": _environment}.items():
        ours, theirs = facts(a), facts(b)
        names = [name for name in ours | theirs if ours.get(name, "–") != theirs.get(name, "–")]
        if names:
            tables.append(_side_by_side(title, ours, theirs, names))
        elif ours:
            alike.append(title.lower())
    notes = [f"The same in both: {', '.join(alike)}."] if alike else []
    if not (a.shows_target and b.shows_target):
        notes.append("A trial that has not won its search shows no score of its target.")
    if a.record or b.record:
        tables.append(_side_by_side("Results", _results(a), _results(b), list(_results(a) | _results(b))))
    return [
        Table("runs", "The two runs.", ["", "Run", "Training", "State"], runs, "llll", notes=notes),
        *tables,
        _curves(a, b),
        _classes(a, b),
    ]


def _read(folder: RunFolder) -> _Side:
    record, shows_target = folder.record(), may_show_target(folder.path.parent, folder.id)
    if not (described := record or folder.claim()):
        raise InputError(f"'{folder.path}' holds neither a record nor a plan.")
    rounds = record.rounds if record else folder.history_so_far()
    shown = rounds if shows_target else [played.without_targets() for played in rounds]
    return _Side(described.spec, record, shown, shows_target)


def _side_by_side(title: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], names: list[str]) -> Table:
    body = [cells(name, *(as_text(side.get(name, "–")) for side in (ours, theirs))) for name in names]
    return Table(title.lower(), f"{title}.", ["", "A", "B"], body, "lll")


def _settings(side: _Side) -> dict[str, Any]:
    spec, data = side.spec, side.spec.data
    return {
        "data": f"{data.name}, {data.images:,} images, {data.fingerprint[:8]}",
        "data split": f"{data.split}, {data.split_sha256[:8]}",
        **({"class names": ", ".join(data.class_words)} if data.class_words else {}),
        "target": spec.place,
        "seed": spec.seed,
        "method": "+".join(each.name for each in spec.method.methods),
        "weighting": spec.weighting.name,
    } | spec.all_settings()


def _code(side: _Side) -> dict[str, Any]:
    return {
        part.name: f"version {part.version}, " + (f"plugin {part.code}" if part.code else "built in")
        for part in side.spec.parts()
    }


def _environment(side: _Side) -> dict[str, Any]:
    """A resumed run may have had several. Their values then stand in order."""
    used = (
        [each.model_dump(exclude={"versions"}) | each.versions for each in side.record.environments]
        if side.record
        else []
    )
    return {
        name: ", then ".join(dict.fromkeys(as_text(each[name]) for each in used if name in each))
        for one in used
        for name in one
    }


def _results(side: _Side) -> dict[str, Any]:
    if not (record := side.record):
        return {}
    return {
        "selected round": record.selected.round,
        "source validation": f"{record.selected.source_val:.2f}",
        "target accuracy": f"{record.selected.accuracy:.2f}" if side.shows_target else "–",
        "model": record.selected.model_sha256[:16],
        "starting model": record.initial_sha256[:16],
        "steps": record.cost.steps,
        "sent": size_text(record.cost.bytes_sent),
        "seconds": f"{record.cost.seconds:.1f}",
    }


def _curves(a: _Side, b: _Side) -> Table:
    def numbers(played: Round | None) -> list[str]:
        if not played:
            return ["–"] * 3
        losses = [loss for client in played.clients if (loss := client.logged.get("train_loss")) is not None]
        target = "–" if played.target_accuracy is None else f"{played.target_accuracy:.2f}"
        return [f"{fmean(losses):.4f}" if losses else "–", f"{played.source_val:.2f}", target]

    def training(played: Round) -> object:
        return played.source_val, [client.model_dump(exclude={"logged"}) for client in played.clients]

    body = [
        cells(r, *(text for pair in zip(numbers(ours), numbers(theirs), strict=True) for text in pair))
        for r, (ours, theirs) in enumerate(zip_longest(a.rounds, b.rounds))
    ]
    common = list(zip(a.rounds, b.rounds, strict=False))
    parting = next((r for r, (ours, theirs) in enumerate(common) if training(ours) != training(theirs)), None)
    note = (
        f"Their clients' weights and scores are equal in the {len(common)} round(s) that both have played."
        if parting is None
        else f"Their clients' weights or scores first differ in round {parting}."
    )
    spanners = [("", 1), ("Training loss", 2), ("Source val", 2), ("Target", 2)]
    return Table("curves", "Curves.", ["Round", *"AB" * 3], body, "r" * 7, spanners, notes=[note])


def _classes(a: _Side, b: _Side) -> Table:
    def recalls(side: _Side) -> dict[tuple[str, str], float]:
        counts, names = (
            side.record.selected.counts if side.record and side.shows_target else {},
            side.spec.data.classes,
        )
        return {
            (target or "in-domain test", names[label]): score.recall
            for target, own in counts.items()
            for label, score in by_class(own)
        }

    ours, theirs, body = recalls(a), recalls(b), []
    for key in ours | theirs:
        scores = (f"{side[key]:.2f}" if key in side else "–" for side in (ours, theirs))
        change = f"{theirs[key] - ours[key]:+.2f}" if key in ours and key in theirs else "–"
        body.append(cells(*key, *scores, change))
    notes = [] if ours and theirs else ["A dash marks a run that has no counts by class to show."]
    caption = "Recall (%) of the selected model, by class."
    return Table("classes", caption, ["Target", "Class", "A", "B", "B − A"], body, "llrrr", notes=notes)
