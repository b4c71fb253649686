"""How steeply a model's training loss rises around its weights."""

import copy

import pandas as pd
import torch
import torch.nn.functional as F

from feddg_bench.engine.batches import scan
from feddg_bench.engine.run import Run
from feddg_bench.hooks.network import Network
from feddg_bench.system import streams

RADII = (0.1, 0.2, 0.4, 0.6)
_DIRECTIONS = 4
_MOST_IMAGES = 256


@torch.no_grad()
def rise_in_loss(run: Run, model: Network) -> pd.DataFrame:
    """Move the trained weights along seeded random directions, and give the cross-entropy's rise on each.

    As in Li et al. (NeurIPS 2018), each filter moves by the radius times its own norm, and biases stay.
    A direction follows from the seed and the weight's name, so recipes share them.
    """
    seed, trained = run.spec.seed, torch.cat([shard.train for shard in run.shards])
    sample = torch.randperm(len(trained), generator=streams.generator(seed, "flatness"))[:_MOST_IMAGES]
    batches, moved = list(scan(run.table, trained, sample)), copy.deepcopy(model).eval()
    weights = {name: weight for name, weight in moved.trainable().items() if weight.ndim > 1}
    centre = {name: weight.clone() for name, weight in weights.items()}

    def loss() -> float:
        with streams.seeded(seed, "flatness", device=run.table.device):
            sums = [F.cross_entropy(moved(batch.images), batch.labels, reduction="sum") for batch in batches]
        return float(sum(sums)) / len(sample)

    lines, at_centre = [], loss()
    for direction in range(_DIRECTIONS if weights else 0):
        steps = {name: _step(weight, seed, direction, name) for name, weight in centre.items()}
        lines.append((direction, 0.0, 0.0))
        for radius in RADII:
            for name, weight in weights.items():
                weight.copy_(centre[name] + radius * steps[name])
            lines.append((direction, radius, loss() - at_centre))
    return pd.DataFrame(lines, columns=["direction", "radius", "rise"])


def _step(weight: torch.Tensor, *key: object) -> torch.Tensor:
    filters = weight.flatten(1)
    noise = torch.randn(filters.shape, generator=streams.generator("flatness", *key)).to(filters)
    return (F.normalize(noise) * filters.norm(dim=1, keepdim=True)).view(weight.shape)
