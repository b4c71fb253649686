"""Runs of a few steps on generated images, for the conformance check and the device check."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feddg_bench.config.settings import CLIP
from feddg_bench.config.study import Resources, Study
from feddg_bench.engine.devices import choose_device, configured
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.run import Run
from feddg_bench.hooks.parts import Method, Part
from feddg_bench.hooks.tensors import Tensors, copies_on, to_bytes
from feddg_bench.models.clip import require_open_clip
from feddg_bench.store.checkpoint import read_model
from feddg_bench.store.records import KeptModel, Record
from feddg_bench.study.plan import plan
from feddg_bench.system import streams
from feddg_bench.system.files import write_atomically

_TARGET = "d"


def tiny_settings(parts: Iterable[type[Part]]) -> dict[str, Any]:
    """Three short rounds, with whatever these parts need to show their effect in them."""
    parts = list(parts)
    own = {f"{part.name}.{key}": value for part in parts for key, value in part.conformance_settings.items()}
    if any(issubclass(part, Method) and part.needs_mixed_clients for part in parts):
        own["domain_mix"] = 0.5
    return {"rounds": 3, "local_steps": 2, "batch_size": 8} | own


@dataclass(frozen=True)
class Sandbox:
    """A scratch folder with generated images, a cache and a store."""

    folder: Path
    plugins: list[Path] = field(default_factory=list)

    def clip_settings(self) -> dict[str, Any]:
        """The settings that give a method a text head, on a tiny CLIP with random weights."""
        if not (folder := self.folder / "clip").exists():
            write_tiny_clip(folder)
        return {"backbone": f"{CLIP}{folder}", "head": "text", "train": "adapter"}

    def job(self, recipe: str, settings: Mapping[str, Any], device: str, **options: Any) -> Job:
        return plan(self.study(recipe, settings, **options), Resources(device=device)).jobs[0]

    def study(
        self, recipe: str, settings: Mapping[str, Any], target_seed: int = 0, preset: str = "demo"
    ) -> Study:
        """Ask for one training. Another `target_seed` gives only the target other images."""
        data = self.folder / f"data-{target_seed}"
        if not data.exists():
            _draw(data, target_seed)
        return Study(
            methods=[recipe],
            datasets=[str(data)],
            preset=preset,
            targets=[_TARGET],
            seeds=[0],
            settings=dict(settings),
            plugins=self.plugins,
            results=self.folder / "results",
            cache=self.folder / "cache",
        )


class Trained(NamedTuple):
    """What came of a tiny run. Its tensors are on the CPU."""

    record: Record
    initial: Tensors
    last: Tensors
    stage_logits: list[Tensor]

    def training(self) -> tuple[Any, ...]:
        """All that training and selection gave, with nothing of the target."""
        record = self.record
        history = [(played.source_val, played.clients, played.bytes_sent) for played in record.rounds]
        selected = record.selected.model_sha256, record.selected.round
        return record.last.model_sha256, selected, history, record.cost.steps

    def target_scores(self) -> list[Any]:
        return [self.record.selected.accuracy, *(logits.tolist() for logits in self.stage_logits)]


def train_afresh(
    job: Job,
    pausing: bool = False,
    in_place_of: Callable[[Method], Method] = lambda method: method,
    device: torch.device | None = None,
) -> Trained:
    """Train from an empty store. With `pausing`, set the run up anew from its checkpoint for each round.

    `in_place_of` gives the method that plays the rounds after the last pause.
    """
    shutil.rmtree(job.results, ignore_errors=True)
    device = device or choose_device(job.device)
    with configured(device, job.threads):
        for r in range(1, job.spec.rounds) if pausing else []:
            Run(job, device).train(until=r)
        run = Run(job, device)
        run.task = replace(run.task, method=in_place_of(run.task.method))
        record = run.finish(run.train())
        logits = _stage_logits(run, _stored(run, record.selected))
    return Trained(record, copies_on(run.task.replica.initial, "cpu"), _stored(run, record.last), logits)


def score_again(job: Job, record: Record) -> list[Any]:
    """Give the `target_scores` of the job that was trained last, from its stored model and a new run."""
    device = choose_device(job.device)
    with configured(device, job.threads):
        run = Run(job, device)
        selected = _stored(run, record.selected)
        accuracy = run.target.accuracy(run.task.replica.load(selected))
        return [accuracy, *(logits.tolist() for logits in _stage_logits(run, selected))]


def _stored(run: Run, kept: KeptModel) -> Tensors:
    return read_model(run.folder.model_file(kept.model_sha256), kept.model_sha256)


def _stage_logits(run: Run, selected: Tensors) -> list[Tensor]:
    return [run.predictions_after(stage, selected).logits.cpu() for stage in run.job.stages]


def write_tiny_clip(folder: Path) -> None:
    """Save a CLIP for images of 16 pixels, with random weights, as open_clip reads it."""
    require_open_clip()
    import open_clip

    vision = {"image_size": 16, "patch_size": 4, "width": 16, "head_width": 8, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": {"width": 8, "heads": 2, "layers": 2}}
    with streams.seeded("tiny CLIP"):
        state = open_clip.CLIP(**config).state_dict()
    write_atomically(folder / "open_clip_config.json", json.dumps({"model_cfg": config}).encode())
    write_atomically(folder / "open_clip_model.safetensors", to_bytes(state))


def _draw(folder: Path, target_seed: int) -> None:
    """Noisy class patterns in four tints. The sources differ in size, so that weights matter."""
    patterns = np.random.RandomState(9).uniform(0, 130, (3, 4, 4, 1)).repeat(4, 1).repeat(4, 2)
    for tint, (domain, size) in enumerate({"a": 18, "b": 27, "c": 36, _TARGET: 18}.items()):
        random = np.random.RandomState(tint + 10 * target_seed * (domain == _TARGET))
        for index in range(size):
            path = folder / domain / f"class{index % 3}" / f"{index}.ppm"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = patterns[index % 3] + 10 * tint + random.uniform(0, 90, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path)
