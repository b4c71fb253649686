"""The one planner: `bench run`, `--vary`, `bench tune`, suites and the Python API all come through it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from feddg_bench.config.request import MAX_RUNS
from feddg_bench.config.study import MAX_TRIALS, Resources, Study
from feddg_bench.engine.jobs import Job
from feddg_bench.errors import InputError, unknown
from feddg_bench.results.lines import row_of
from feddg_bench.results.pairing import baseline_rows
from feddg_bench.results.selection import SOURCE_VAL, VAL_DOMAIN, Rule, rule_named
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.plans import SEARCH_SEED, Build, Cell, Plan, PlannedRow, read_plans
from feddg_bench.study.ablations import following
from feddg_bench.study.blocks import Block, blocks_of, require_varied
from feddg_bench.study.building import BuiltRow, RowBuilder
from feddg_bench.study.resources import worker_device
from feddg_bench.study.search import Spaces, with_search
from feddg_bench.study.summary import summary

_LOGGERS = ("tensorboard",)


@dataclass(frozen=True)
class Planned:
    """A study that is ready to be trained."""

    study: Study
    plan: Plan
    jobs: list[Job]
    """Each cell's training once. A search's have no stages yet, since those wait until a trial is chosen."""
    summary: list[str]
    unused: set[str]
    """The parts that were given settings, and that no recipe has."""

    @property
    def rule(self) -> Rule:
        return rule_named(self.study.select or SOURCE_VAL.name)


def plan(study: Study, resources: Resources) -> Planned:
    rule = _checked_rule(study)
    if study.results.is_file():
        raise InputError(f"--results '{study.results}' is a file, and no folder. Give a bundle to --reuse.")
    device = worker_device(resources)
    blocks = blocks_of(study, device)
    seeds, trials = len(study.seeds), study.trials or 1
    _require_few_enough(
        _count_trainings(blocks) * (trials + seeds if study.search == "once" else trials * seeds)
    )
    spaces = Spaces(study, rule, blocks) if study.trials else None

    builder, rows = RowBuilder(resources, device, _reused_builds(study)), []
    for block in blocks:
        for place in range(len(block.recipes)):
            row = builder.build(block, place)
            _require_selectable(row.planned, rule)
            rows.append(with_search(row, spaces.tuning(row), builder) if spaces and not block.like else row)
    rows = [following(row, rows, study, builder) if row.block.like else row for row in rows]
    _require_baseline(study.baseline, [row.planned for row in rows])
    require_varied(study, [row.planned for row in rows])

    cells: list[Cell] = []
    jobs: dict[str, Job] = {}
    for cell, job in _trainings(rows, study, spaces):
        cells.append(cell)
        stages = {stage.id: stage for stage in [*jobs.get(cell.run, job).stages, *job.stages]}
        jobs[cell.run] = job.model_copy(update={"stages": list(stages.values())})
    # The reason that a build can't use the cache may quote a path.
    builds = {key: build for key, build in builder.builds.items() if not build.why_uncached}
    stored = Plan(
        study=blocks[0].settled(study), rows=[row.planned for row in rows], cells=cells, builds=builds
    )
    _require_trainable(stored)
    unused = set.intersection(*(block.unused_parts for block in blocks))
    return Planned(study, stored, list(jobs.values()), summary(rows, device), unused)


def _checked_rule(study: Study) -> Rule:
    """Check the options that no row has a say in, and return the selection rule."""
    for logger in study.log:
        if logger.lower() not in _LOGGERS:
            raise unknown("value of --log:", logger, _LOGGERS)
        if not find_spec(logger.lower()):
            raise InputError(f"--log {logger} needs that package. Install it: pip install {logger}")
    rule = rule_named(study.select or SOURCE_VAL.name)
    if study.trials is None:
        if study.search:
            raise InputError("search is for a study with trials. Use `tune`.")
        return rule
    if not 1 <= study.trials <= MAX_TRIALS:
        raise InputError(f"--trials must lie between 1 and {MAX_TRIALS:,}.")
    if study.until_round is not None:
        raise InputError("A trial is judged at its end, so a search takes no --until-round.")
    if study.vary:
        raise InputError("A search takes no vary. Put the values in its space, as a choice.")
    if rule not in (SOURCE_VAL, VAL_DOMAIN):
        raise InputError(f"A search chooses by validation, so it takes no --select {rule.name}.")
    return rule


def _reused_builds(study: Study) -> dict[str, Build]:
    plans = (plan for store in as_stores(study.reuse) for plan in read_plans(store).plans)
    return {key: build for plan in plans for key, build in plan.builds.items()}


def _count_trainings(blocks: Sequence[Block]) -> int:
    """Count one seed's trainings before any image is decoded. Rows that share one count once."""
    federations = {key: block.federations for block in blocks for key in block.training_keys()}
    return sum(federations.values())


def _require_few_enough(trainings: int) -> None:
    if trainings > MAX_RUNS:
        raise InputError(
            f"That is {trainings:,} trainings, and one command takes at most {MAX_RUNS:,}. Split the study."
        )


def _require_trainable(plan: Plan) -> None:
    runs: set[str] = set()
    for own, deciding in plan.choices:
        if not deciding:
            row = plan.rows[own[0].row].spec.recipe()
            raise InputError(f"{row} has other sources or targets than the row that it is like.")
        runs.update(cell.run for cell in (own if own is deciding else own[:1]))
    _require_few_enough(len(runs))


def _require_baseline(baseline: str | None, planned: Sequence[PlannedRow]) -> None:
    rows = list(map(row_of, planned))
    if baseline and not baseline_rows(rows, baseline):
        problem = unknown("baseline", baseline, sorted({row.label for row in rows}))
        raise InputError(f"{problem} A baseline must be one of the study's rows.")


def _require_selectable(row: PlannedRow, rule: Rule) -> None:
    if lack := rule.lack_of(row.spec):
        raise InputError(f"--select {rule.name} needs {lack}.")
    if row.stage and rule is not SOURCE_VAL:
        raise InputError(
            f"{row.stage.label} adapts the model that source validation selects, so it has no score under"
            f" --select {rule.name}. Drop one of them."
        )


def _trainings(rows: Sequence[BuiltRow], study: Study, spaces: Spaces | None) -> Iterator[tuple[Cell, Job]]:
    """Go seed by seed and then target by target, so that an unfinished study already holds whole pairs."""
    once = [spaces.trials(row, SEARCH_SEED) for row in rows] if spaces and study.search == "once" else []
    for seed in [SEARCH_SEED, *study.seeds] if once else study.seeds:
        found = []
        for place, row in enumerate(rows):
            if seed == SEARCH_SEED and row.block.like:
                continue
            targets = row.block.targets
            trials = once[place] if once else spaces.trials(row, seed) if spaces else [(row.planned.spec, {})]
            for number, (of_trial, drawn) in enumerate(trials):
                for spec in of_trial.trainings(targets, seed):
                    asked = [target for target in spec.targets if target in targets]
                    trial = number if spaces else None
                    cell = Cell(
                        row=place,
                        run=spec.id,
                        targets=asked,
                        seed=seed,
                        source=spec.source,
                        trial=trial,
                        drawn=drawn,
                    )
                    found.append((targets.index(asked[0]), cell, row.job.model_copy(update={"spec": spec})))
        yield from ((cell, job) for _, cell, job in sorted(found, key=lambda each: each[0]))
