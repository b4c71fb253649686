"""Stored runs as the cells of tables, and the score that a rule picks from each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from feddg_bench.analysis.metrics import ACCURACY, Metric
from feddg_bench.analysis.recipes import StoredRecipe
from feddg_bench.analysis.selection import Rule
from feddg_bench.analysis.trials import Contest
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.index import StoredRun, Summary, list_runs, unlisted_run
from feddg_bench.store.records import IN_DOMAIN, Record, Round, Scored, StageRecord
from feddg_bench.store.runs import RunFolder
from feddg_bench.store.searches import SearchedCell, plain_runs, read_cells, trial_runs


class Pick(NamedTuple):
    """The round that counts, with its scores. The digest is None if its model was not kept."""

    round: int
    accuracy: float
    source_val: float
    model_sha256: str | None
    score: float
    """On the target, in the metric that was asked for, as is `in_domain`."""
    validation: float
    """The validation score that the rule went by."""
    val_domain: float | None = None
    in_domain: float | None = None
    all_domains: float | None = None
    """With a `test_share`: the plain mean over the target and each source's test images."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One recipe, target and seed: finished, or asked for and not there."""

    recipe: StoredRecipe
    run: StoredRun
    contest: Contest | None = None
    """Set in a tuned row, whose run is the chosen trial."""

    @property
    def drawn(self) -> dict[str, Any]:
        """The settings in which its chosen trial differs from its recipe."""
        chosen = self.contest.chosen if self.contest else None
        return self.contest.trials[chosen].drawn if self.contest and chosen is not None else {}

    @property
    def spec(self) -> RunSpec:
        """Its run's spec. A chosen trial's is in its record."""
        record = self.record if self.drawn else None
        return record.spec if record else self.recipe.spec.at(self.run.target, self.run.seed)

    @property
    def members(self) -> "tuple[Entry, ...]":
        """An entry for each training behind this cell."""
        return (self,)

    def under(self, recipe: StoredRecipe) -> "Entry":
        """The same training, under a recipe with another stage or none."""
        return replace(self, recipe=recipe)

    @property
    def stage(self) -> PartSpec | None:
        return self.recipe.stage

    @property
    def folder(self) -> RunFolder:
        return self.run.folder

    @property
    def summary(self) -> Summary | None:
        return self.run.summary

    @property
    def record(self) -> Record | None:
        """Read the whole record. It is not kept, as a large store's would fill the memory."""
        if not self.summary:
            return None
        return _shared_record(self.run.same_as) if self.run.same_as else self.folder.record()

    @property
    def adapted(self) -> StageRecord | None:
        """The result of its stage, if it has one that has run."""
        return self.summary.stages.get(self.stage.id) if self.summary and self.stage else None

    @property
    def done(self) -> bool:
        return self.summary is not None and (self.stage is None or self.adapted is not None)

    @property
    def precisions(self) -> set[str]:
        """The precisions that it was trained in."""
        return {used.precision for used in self.summary.environments} if self.summary else set()

    def history(self, record: Record | None = None) -> list[Round]:
        """Read the rounds that it has played, whether or not it is finished. Its record may be at hand."""
        if not (record := record or self.record) and self.recipe.tuning:
            return []  # That trial may yet lose.
        rounds = record.rounds if record else self.folder.history_so_far()
        if rounds and (target := self.run.target) in rounds[0].other_targets:
            return [one.model_copy(update={"target_accuracy": one.other_targets[target]}) for one in rounds]
        return rounds

    @property
    def has_counts(self) -> bool:
        """False for a result from release 1, which has only its accuracy."""
        return not (self.done and self.summary) or bool((self.adapted or self.summary.selected).scores)

    def pick(self, rule: Rule, metric: Metric = ACCURACY) -> Pick | None:
        """The scores under a selection rule, or None if the run is not done."""
        if not (summary := self.summary) or not self.done:
            return None
        if rule.kept or summary.exported:
            if not (model := rule.kept(summary) if rule.kept else summary.selected):
                return None
            scored = self.adapted or model
            return Pick(
                *(model.round, self._score(scored, ACCURACY), model.source_val, model.model_sha256),
                *(self._score(scored, metric), rule.validation(model), model.val_domain),
                scored.scores.get(IN_DOMAIN, {}).get(metric.name),
                self._all_domains(scored, metric),
            )
        history = self.history()
        best = rule.choose(history)
        played, accuracy = history[best], history[best].target_accuracy or 0
        digest = {model.round: model.model_sha256 for model in (summary.selected, summary.last)}.get(best)
        return Pick(best, accuracy, played.source_val, digest, accuracy, played.source_val, played.val_domain)

    def _all_domains(self, scored: Scored, metric: Metric) -> float | None:
        spec, target = self.recipe.spec, self.run.target
        if not spec.settings.test_share:
            return None
        domains = [target, *([spec.source] if spec.source else spec.sources_for(target))]
        return _mean([scored.scores.get(name, {}).get(metric.name) for name in domains])

    def _score(self, scored: Scored, metric: Metric) -> float:
        if metric is ACCURACY and not scored.scores:
            return scored.accuracy
        return scored.scores[self.run.target][metric.name]


@dataclass(frozen=True, slots=True)
class MeanOverSources(Entry):
    """The cell of a method that trains on each source by itself. Its `run` is one that isn't done, if any."""

    by_source: tuple[Entry, ...] = ()
    has_every_source: bool = False

    @property
    def members(self) -> tuple[Entry, ...]:
        return self.by_source

    def under(self, recipe: StoredRecipe) -> Entry:
        members = (each.under(replace(each.recipe, stage=recipe.stage)) for each in self.by_source)
        return replace(self, recipe=recipe, by_source=tuple(members))

    @property
    def done(self) -> bool:
        return self.has_every_source and all(member.done for member in self.by_source)

    def history(self, record: Record | None = None) -> list[Round]:
        """The mean scores in the rounds that every source's training has played."""
        return [
            rounds[0].model_copy(
                update={
                    "clients": [client for played in rounds for client in played.clients],
                    **{
                        name: _mean([getattr(played, name) for played in rounds])
                        for name in ("source_val", "target_accuracy", "val_domain")
                    },
                }
            )
            for rounds in zip(*(member.history() for member in self.by_source), strict=False)
        ]

    def pick(self, rule: Rule, metric: Metric = ACCURACY) -> Pick | None:
        """The mean over the sources. An oracle takes the best source too."""
        picks = [pick for member in self.by_source if (pick := member.pick(rule, metric))]
        if not self.done or not picks:
            return None
        if rule.reads_target:
            return max(picks, key=lambda pick: pick.score)
        scores = [name for name in Pick._fields if name not in ("round", "model_sha256")]
        means: dict[str, Any] = {name: _mean([getattr(pick, name) for pick in picks]) for name in scores}
        return Pick(round=max(pick.round for pick in picks), model_sha256=None, **means)


def _mean(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


def read_entries(store: Path) -> list[Entry]:
    """List each run of a store, alone and with each of its stages. A search gives its chosen trials."""
    runs, cells = {run.folder.id: run for run in list_runs(store)}, read_cells(store)
    only_trials = trial_runs(cells) - plain_runs(store)
    recipes: dict[int, list[StoredRecipe]] = {}
    entries = []
    for run in runs.values():
        if run.folder.id not in only_trials:
            template = run.template
            if id(template) not in recipes:
                recipes[id(template)] = [StoredRecipe(template.spec, s) for s in [None, *template.stages]]
            on_targets = _on_each_target(run, template.spec)
            entries += [Entry(recipe, each) for each in on_targets for recipe in recipes[id(template)]]
    return entries + tuned_entries(store, cells, runs)


def tuned_entries(store: Path, cells: Iterable[SearchedCell], listed: Mapping[str, StoredRun]) -> list[Entry]:
    """Make an entry of each searched cell. Runs that are not `listed` are read from their folders."""
    recipes: dict[object, StoredRecipe] = {}
    entries = []
    for cell in cells:
        recipe = StoredRecipe(cell.spec, cell.stage, cell.tuning)
        recipe = recipes.setdefault(
            (recipe.key, cell.spec.protocol, recipe.stored_label, cell.spec.source), recipe
        )
        contest = Contest(cell, cache(partial(_trial_run, store, cell.spec, listed)))
        entries += [Entry(recipe, run, contest) for run in _on_each_target(contest.standing_run, cell.spec)]
    return entries


@lru_cache(maxsize=64)
def _shared_record(run: StoredRun) -> Record | None:
    """Keep the latest records that serve several targets, as each of those asks for them."""
    return run.folder.record()


def _on_each_target(run: StoredRun, spec: RunSpec) -> list[StoredRun]:
    return list(map(run.on, spec.shared_targets)) or [run]


def _trial_run(store: Path, like: RunSpec, listed: Mapping[str, StoredRun], run: str) -> StoredRun:
    return listed.get(run) or unlisted_run(store, run, like)
