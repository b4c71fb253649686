"""Measuring the terms of GA's bound on finished runs. This reads the target, and feeds nothing back."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from feddg_bench.config.registry import Registry
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.dataset import save_for_workers
from feddg_bench.data.partition import shards_of
from feddg_bench.data.table import ImageTable
from feddg_bench.engine.batches import scan
from feddg_bench.engine.devices import choose_device
from feddg_bench.engine.stored_data import data_of
from feddg_bench.hooks.network import Network
from feddg_bench.models.export import restore
from feddg_bench.models.stored import clip_file, whole_model
from feddg_bench.results.bound import Measured
from feddg_bench.results.results import Results
from feddg_bench.store.records import Record
from feddg_bench.system import streams

log = logging.getLogger(__name__)

_MOST_IMAGES = 400
_FOLDS = 5


def proxy_a_distance(first: np.ndarray, second: np.ndarray) -> float | None:
    """2·(1 − 2ε), where ε is a cross-validated classifier's error at telling equal numbers of each apart."""
    count = min(len(first), len(second))
    if count < _FOLDS:
        return None
    features, sides = np.concatenate([first[:count], second[:count]]), np.repeat([0, 1], count)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    accuracy = cross_val_score(
        classifier, features, sides, cv=StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    ).mean()
    return max(0.0, float(2 * (2 * accuracy - 1)))


def measure_terms(
    trainings: Sequence[Results], data: Path | None, plugins: Sequence[Path], cache: Path | None, device: str
) -> dict[tuple[str, str], list[Measured]]:
    """The terms of each finished run, by its id and target."""
    registry, found = Registry(plugins), {}
    for group in trainings:
        images, side = data_of(group, data, cache_folder(cache)), group.spec.settings.image_size
        table = ImageTable(save_for_workers(images, side, cache_folder(cache)), choose_device(device.lower()))
        for run in group.runs[group.runs.state == "done"].itertuples():
            folder = run.stored.folder
            record = folder.record()
            log.info(f"Measuring {record.spec}")
            model = restore(
                record.spec, whole_model(folder, record, cache), registry, clip_file(folder, record, cache)
            )
            held_out = group.data.domains.index(run.target)
            found[folder.id, run.target] = _terms(record, model.to(table.device), table, held_out)
    return found


def _terms(record: Record, model: Network, table: ImageTable, held_out: int) -> list[Measured]:
    spec = record.spec
    if spec.settings.val_share:
        table.shuffle_split(spec.seed)

    @torch.no_grad()
    def features(indices: Tensor) -> np.ndarray:
        ids = torch.randperm(len(indices), generator=streams.generator(spec.seed, "diagnose"))[:_MOST_IMAGES]
        return torch.cat([model.features(batch.images) for batch in scan(table, indices, ids)]).cpu().numpy()

    shards = {shard.name: shard for shard in shards_of(table, spec)}
    target = features(table.select(held_out))
    parameters = sum(weight.numel() for weight in model.trainable().values())
    return [
        Measured(
            client,
            proxy_a_distance(features(shards[client.client].train), target),
            parameters,
            record.client_sizes[client.client],
            len(record.client_sizes),
        )
        for client in record.rounds[record.selected.round].clients
    ]
