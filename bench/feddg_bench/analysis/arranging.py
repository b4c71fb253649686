"""Sorting entries into rows and tables, so that only like is ever set beside like."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from feddg_bench.analysis.entries import Entry, MeanOverSources
from feddg_bench.analysis.metrics import ACCURACY, METRICS, Metric
from feddg_bench.analysis.recipes import RowKey, StoredRecipe, differing
from feddg_bench.analysis.results import Cell, Group, Row
from feddg_bench.analysis.selection import SOURCE_VAL, Rule
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING
from feddg_bench.config.settings import OPTIMIZER_SETTINGS
from feddg_bench.errors import InputError, first_few

log = logging.getLogger(__name__)


def arrange(entries: Iterable[Entry], rule: Rule = SOURCE_VAL, metric: Metric | None = None) -> list[Group]:
    """Sort entries into tables and rows. A cell that several runs could fill counts once.

    Without a metric, each table shows the one that its runs select by.
    """
    if rule.reads_target and metric not in (None, ACCURACY):
        raise InputError(f"Rounds keep only their accuracy, so --select {rule.name} takes no other --metric.")
    groups: dict[str, Group] = {}
    rivals: dict[RowKey, dict[Cell, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in _usable(list(entries), rule):
        spec = entry.recipe.spec
        if not (group := groups.get(table := entry.recipe.key.comparison)):
            shown = metric or (ACCURACY if rule.reads_target else METRICS[spec.settings.metric])
            group = groups[table] = Group(spec, rule, metric=shown)
        # Another copy of the same data may spell a domain in another way.
        target = group.data.domains[spec.data.domains.index(entry.run.target)]
        rivals[entry.recipe.key][target, entry.run.seed].append(entry)

    for key, cells in rivals.items():
        group = groups[key.comparison]
        group.rows.append(Row({cell: _filling(cells[cell]) for cell in cells}, rule, metric=group.metric))
    several = (each for cells in rivals.values() for each in cells.values() if len(each) > 1)
    _warn_of_disagreement([alike for each in several for alike in _by_source(each) if len(alike) > 1])
    _drop_those_without_counts(groups)
    for group in groups.values():
        _trim_single_sources(group)
        group.rows.sort(key=_row_order)
        _tell_apart(group)
    return sorted(
        groups.values(), key=lambda g: (g.data.name, g.spec.settings.clients_per_domain, g.digest, g.trials)
    )


def _usable(entries: list[Entry], rule: Rule) -> list[Entry]:
    """Leave out, with a warning, the entries that have no score under a rule."""
    if rule is not SOURCE_VAL and any(entry.stage for entry in entries):
        log.warning(
            f"Stages adapt the model that source validation selected, so --select {rule.name} leaves them"
            " out."
        )
        entries = [entry for entry in entries if not entry.stage]
    if rule.reads_val_domain:
        validated = [entry for entry in entries if entry.recipe.spec.validation_domains]
        if entries and not validated:
            raise InputError(
                f"--select {rule.name} needs runs with a validation domain. Train with --val-domains or"
                " --split fixed."
            )
        if len(validated) < len(entries):
            log.warning(f"{len(entries) - len(validated)} run(s) without a validation domain are left out.")
        return validated
    if not rule.reads_target:
        return entries
    tracked = [entry for entry in entries if entry.recipe.spec.settings.track_target]
    if entries and not tracked:
        raise InputError(
            f"{rule.name.capitalize()} selection needs the target's score in every round. Train with --set"
            " track_target=true."
        )
    every, kept = ({(e.recipe.key, e.run.target, e.run.seed) for e in each} for each in (entries, tracked))
    if every != kept:
        log.warning(f"{len(every - kept)} run(s) without track_target are left out.")
    return tracked


def _drop_those_without_counts(groups: dict[str, Group]) -> None:
    """Leave out the tables whose metric some of their runs can't give, and refuse if that is all of them."""
    problems = []
    for key, group in list(groups.items()):
        entries = (entry for row in group.rows for entry in row.entries.values())
        if group.metric is not ACCURACY and (old := sum(not entry.has_counts for entry in entries)):
            del groups[key]
            problems.append(
                f"The counts by class are missing from {old} run(s) on {group.data.title}, as release 1"
                f" didn't keep them, so their table has no {group.metric.words}. Leave them out with the"
                " filters, or train them again with another --results."
            )
    if problems and not groups:
        raise InputError(problems[0])
    for problem in problems:
        log.warning(problem)


def _trim_single_sources(group: Group) -> None:
    """A training on one source is scored on every other domain. Keep the targets that were asked for."""
    singles = [row for row in group.rows if row.spec.source]
    asked = {target for row in group.rows if not row.spec.source for target, _ in row.entries}
    for row in singles:
        whole = {
            t for (t, _), e in row.entries.items() if isinstance(e, MeanOverSources) and e.has_every_source
        }
        kept = whole & asked or whole
        row.entries = {cell: entry for cell, entry in row.entries.items() if cell[0] in kept} or row.entries


def _by_source(rivals: Sequence[Entry]) -> list[list[Entry]]:
    found = defaultdict(list)
    for entry in rivals:
        spec = entry.recipe.spec
        found[spec.data.domains.index(spec.source) if spec.source else 0].append(entry)
    return [found[place] for place in sorted(found)]


def _filling(rivals: Sequence[Entry]) -> Entry:
    """The entry that fills a cell, which for a method that takes each source by itself is their mean."""
    if not rivals[0].recipe.spec.source:
        return _preferred(rivals)
    members = tuple(map(_preferred, _by_source(rivals)))
    first = min(members, key=lambda member: (member.done, member.done or not member.folder.failure()))
    expected = len(first.recipe.spec.sources_for(first.run.target))
    return MeanOverSources(first.recipe, first.run, first.contest, members, len(members) == expected)


def _preferred(rivals: Sequence[Entry]) -> Entry:
    """Choose a finished run, then one with counts, one that tracked the target, and the furthest."""

    def merit(entry: Entry) -> tuple[int, ...]:
        played = 0 if entry.summary else entry.folder.rounds_done()
        return (
            entry.done,
            bool(entry.summary),
            entry.has_counts,
            entry.recipe.spec.settings.track_target,
            played,
        )

    return max(rivals, key=merit) if len(rivals) > 1 else rivals[0]


def _warn_of_disagreement(contested: Iterable[Sequence[Entry]]) -> None:
    found = []
    for rivals in contested:
        done = [entry for entry in rivals if entry.done]
        if len({entry.pick(SOURCE_VAL) for entry in done}) > 1:
            used = _preferred(rivals)
            others = " or ".join(f"'{entry.folder.path}'" for entry in done if entry is not used)
            name = f"{used.recipe.stored_label}, target {used.run.target}, seed {used.run.seed}"
            found.append(f"{name}: '{used.folder.path}' counts, and not {others}")
    if found:
        log.warning(
            f"{len(found)} run(s) are stored more than once, with models or scores that disagree."
            f" {first_few(found, 3, '; ')}."
        )


def _plain_label(recipe: StoredRecipe) -> str:
    """The label without the optimiser's settings."""
    return recipe.label([name for name in recipe.labelled if "." in name])


def _tell_apart(group: Group) -> None:
    """Give the rows of a table what their labels need in order to differ."""
    rows = group.rows
    varied = [name for name in differing([row.recipe for row in rows]) if name in OPTIMIZER_SETTINGS]
    versions = defaultdict(set)
    for row in rows:
        versions[_plain_label(row.recipe)].add(row.recipe.key._replace(optimizer=()))
    for row in rows:
        row.telling = [name for name in varied if row.recipe.settings[name] != row.recipe.usual.get(name)]
        if len(versions[_plain_label(row.recipe)]) > 1:
            row.code = ".".join(part.id[:4] for part in row.parts if part.name != DEFAULT_WEIGHTING)
            row.code += f" space {row.recipe.tuning.digest()[:4]}" if row.recipe.tuning else ""


def _row_order(row: Row) -> tuple[object, ...]:
    """The default method first, and stages and references last. Under a base, plain weightings lead."""
    key, weighting = row.recipe.key, row.spec.weighting
    own = [name for name in row.recipe.labelled if "." in name]
    labels = {part.name: ":".join([part.name, *texts]) for part, texts in row.recipe.shown_by_part(own)}
    return (
        row.is_reference,
        (bool(row.stage), row.spec.method.name != DEFAULT_METHOD, labels[row.spec.method.name], key.method),
        (key.optimizer, labels[row.stage.name] if row.stage else "", key.stage),
        (weighting.name != DEFAULT_WEIGHTING, bool(weighting.shares or weighting.controls or weighting.code)),
        (not weighting.controls, labels.get(weighting.name, ""), key.weighting),
    )
