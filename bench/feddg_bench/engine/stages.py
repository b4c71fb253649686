"""Scoring a finished training's selected model after a stage, such as test-time adaptation."""

import time
from typing import TYPE_CHECKING

from feddg_bench.engine.target import Predictions, scores_from
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.records import StageRecord

if TYPE_CHECKING:
    from feddg_bench.engine.run import Run


def score_stage(run: "Run", stage: PartSpec, selected: Tensors) -> StageRecord:
    """Score the stage on each target, starting from the selected model every time."""
    started = time.perf_counter()
    counts = {
        name: target.count(predict_with_stage(run, stage, selected, name))
        for name, target in run.held_out.targets.items()
    }
    return StageRecord(
        stage=stage,
        **scores_from(counts),
        model_sha256=digest(selected),
        shuffle_seed=run.spec.seed,
        seconds=time.perf_counter() - started,
        environment=run.environment,
    )


def predict_with_stage(run: "Run", stage: PartSpec, selected: Tensors, target: str) -> Predictions:
    part = run.part(stage)
    if run.job.features and part.needs_pixels:
        run = run.on_pixels
    return run.held_out.targets[target].predictions_after(part, run.task.replica.copy_with(selected))
