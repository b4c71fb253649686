"""Setting stored runs up again, to see what their models say. Nothing feeds back from this."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feddg_bench.config.registry import Registry
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.cached import FeatureFiles
from feddg_bench.data.dataset import Dataset, save_for_workers
from feddg_bench.data.listing import Item
from feddg_bench.engine.batches import scan
from feddg_bench.engine.devices import choose_device, configured
from feddg_bench.engine.flatness import rise_in_loss
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.run import Run, restored_part
from feddg_bench.engine.stored_data import data_of
from feddg_bench.engine.target import Predictions, Target
from feddg_bench.errors import InputError, NeedsPixels, RunError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.tensors import Tensors
from feddg_bench.models.build import build_models
from feddg_bench.models.stored import starting_weights
from feddg_bench.results.inspection import Inspected, accuracy
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.store.checkpoint import read_model
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder
from feddg_bench.study.caching import change_to_the_backbone, feature_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Places:
    """Where the things are that stored runs need."""

    data: Path | None
    plugins: Sequence[Path]
    cache: Path | None
    device: str


def inspect(table: Results, places: Places, with_flatness: bool) -> Iterator[Inspected]:
    """Look into each finished run of a table. Flatness is costly, and is for each row's first seed alone."""
    if not table.rule.kept:
        raise InputError(f"Runs keep no model under --select {table.rule.name}.")
    for line in table.runs[table.runs.state == "done"].itertuples():
        kept = table.rule.model_of(line.summary)
        if not (kept and line.stored.folder.model_file(kept.model_sha256).exists()):
            raise InputError(
                f"{line.row.label}, target {line.target}, seed {line.seed} has no stored model, as after"
                " --keep-models none or in a bundle. Leave it out, or train it with another --results."
            )
    inspector = _Inspector(table, places)
    for row in table.rows:
        done = table.done(row)
        for _, lines in done.groupby([run.id for run in done.stored], sort=False):
            is_first = lines.seed.iloc[0] == done.seed[done.target == lines.target.iloc[0]].min()
            yield inspector.inspect(row, lines, with_flatness and is_first)


class _Inspector:
    def __init__(self, table: Results, places: Places) -> None:
        self._table, self._places, self._cache = table, places, cache_folder(places.cache)
        self._device = choose_device(places.device.strip().lower())
        dataset = data_of(table, places.data, self._cache)
        self._files = save_for_workers(dataset, table.spec.settings.image_size, self._cache)
        self._images = _named_images(dataset)
        self._features: dict[str, FeatureFiles | None] = {}

    def inspect(self, row: Row, lines: pd.DataFrame, with_flatness: bool) -> Inspected:
        folder = lines.stored.iloc[0].folder
        record = folder.record()
        kept = self._table.rule.model_of(record)
        assert kept
        log.info(f"Inspecting {row.label}, target {record.spec.place}, seed {record.spec.seed}")
        state = read_model(folder.model_file(kept.model_sha256), kept.model_sha256)
        with configured(self._device, record.environments[-1].threads):
            try:
                run = Run(self._job(folder, record), self._device)
                try:
                    found = self._look(row, run, state, list(lines.target), with_flatness)
                except NeedsPixels:
                    found = self._look(row, run.on_pixels, state, list(lines.target), with_flatness)
            except RunError as error:
                raise InputError(f"{row.label} can't be set up as it was trained: {error}") from error
        for line in lines.itertuples():
            if abs((again := accuracy(found.images[found.is_of(line.target)])) - line.accuracy) > 1e-9:
                log.warning(
                    f"{row.label} scores {again:.2f}% on {line.target} here, and {line.accuracy:.2f}% in its"
                    " record. Another device or library version can move a few images."
                )
        name = folder.id + (f"+{row.stage.label}" if row.stage else "")
        return replace(found, run=name, images=found.images.assign(run=name))

    def _job(self, folder: RunFolder, record: Record) -> Job:
        claim, last = folder.claim(), record.environments[-1]
        spec = record.spec.replace(
            settings=record.spec.settings.model_copy(update={"precision": last.precision})
        )
        registry, part_files = Registry(self._places.plugins), claim.files if claim else {}
        if absent := [part.name for part in spec.parts() if part.name not in registry.parts]:
            raise InputError(f"{spec.marked_recipe} needs the plugin of '{absent[0]}'. Name its file too.")
        weights = starting_weights(folder, record, self._places.cache)
        if spec.method.id not in self._features:
            features = feature_files(spec.settings, weights, self._cache)
            method = restored_part(spec.method, registry, part_files)
            if features and change_to_the_backbone(
                method, build_models(method, spec, weights), spec.settings, weights
            ):
                features = None
            self._features[spec.method.id] = features
        return Job(
            spec=spec,
            stages=[],
            part_files=part_files,
            plugins=[plugin.resolve() for plugin in self._places.plugins],
            data=self._files,
            backbone_weights=weights,
            features=self._features[spec.method.id],
            results=folder.path.parent,
            device=str(self._device),
            threads=last.threads,
            compile=False,
            traceback=False,
        )

    def _look(self, row: Row, run: Run, state: Tensors, targets: list[str], with_flatness: bool) -> Inspected:
        model, seed = run.task.replica.copy_with(state), run.spec.seed
        groups = [
            ("val", shard.name, Target(run.table, shard.val, seed).predictions(model))
            for shard in run.shards
            if len(shard.val)
        ]
        for name in targets:
            if row.stage:
                logits, indices = run.predictions_after(row.stage, state, name)
                groups.append(("target", "", Predictions(logits[indices.argsort()], indices.sort().values)))
            else:
                groups.append(("target", "", run.held_out.targets[name].predictions(model)))
        images = pd.concat([self._lines(*group) for group in groups], ignore_index=True)
        logits = torch.cat([predictions.logits for *_, predictions in groups]).cpu()
        indices = torch.cat([predictions.indices for *_, predictions in groups])
        features = None if row.stage else _features(run, model, indices)
        flatness = rise_in_loss(run, model) if with_flatness and not row.stage else None
        return Inspected(row, "", seed, images, logits.numpy(), features, flatness)

    def _lines(self, role: str, client: str, predictions: Predictions) -> pd.DataFrame:
        logits, classes = predictions.logits.cpu(), np.array(self._table.data.classes, object)
        return self._images.iloc[predictions.indices.numpy()].assign(
            role=role,
            client=client,
            predicted=classes[logits.argmax(1).numpy()],
            confidence=logits.double().softmax(1).max(1).values.numpy(),
        )


@torch.no_grad()
def _features(run: Run, model: Network, indices: Tensor) -> np.ndarray:
    with run.task.seeded("inspect"):
        features = [model.features(batch.images).flatten(1).cpu() for batch in scan(run.table, indices)]
    return torch.cat(features).numpy()


def _named_images(dataset: Dataset) -> pd.DataFrame:
    """A line for each image. Its path starts at the folder that holds them all, so that it names no user."""
    top = Path(os.path.commonpath([item.path for item in dataset.items]))

    def path_of(item: Item) -> str:
        is_unpacked = ".parquet, row " in item.shown_as.lower()
        return Path(item.shown_as).name if is_unpacked else str(Path(item.path).relative_to(top))

    lines = [(path_of(item), item.domain, item.label, item.path) for item in dataset.items]
    return pd.DataFrame(lines, columns=["path", "domain", "label", "file"])
