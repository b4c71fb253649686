"""What the round loop trains: a run's classifier, or its method's auxiliary network."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from feddg_bench.config.settings import Settings
from feddg_bench.engine.optimizers import Optimizers
from feddg_bench.errors import Diverged
from feddg_bench.hooks.parts import Method, Weighting
from feddg_bench.hooks.tensors import Tensors
from feddg_bench.models.replica import Replica
from feddg_bench.system import streams


@dataclass(frozen=True)
class Task:
    """What the clients and the server both know. It holds no image."""

    replica: Replica
    method: Method
    weighting: Weighting
    optimizers: Callable[[int], Optimizers]
    """Makes fresh ones for a round."""
    settings: Settings
    seed: int
    averages_local: bool = False
    is_classifier: bool = True
    """An auxiliary network is not validated, and has random streams of its own."""

    @property
    def device(self) -> torch.device:
        return self.replica.device

    def seeded(self, *key: object) -> AbstractContextManager[None]:
        """Seed the global generators for one call of a hook."""
        return streams.seeded(self.seed, *key, device=self.device)

    def round_name(self, round: int) -> str:
        return f"round {round}" if self.is_classifier else f"auxiliary round {round}"


def require_sound(where: str, model: Tensors, extras: Tensors | None = None) -> None:
    """Fail the run at the first tensor that is not finite, or that is a negative variance."""
    # A sum is finite only if its terms are, and is far quicker than testing each.
    checks = [
        (f"{name} is not finite. Try a lower lr", tensor.sum())
        for name, tensor in [*model.items(), *(extras or {}).items()]
        if tensor.is_floating_point()
    ]
    checks += [  # The root of a negative number is not finite either.
        (f"{name} is a variance, and has a negative entry", tensor.min().sqrt())
        for name, tensor in model.items()
        if name.endswith("running_var")
    ]
    if not checks:
        return
    problems, numbers = zip(*checks, strict=True)
    # Stacked, to wait for the device only once.
    values = torch.stack([each.to(numbers[0].device) for each in numbers]).tolist()
    for problem, number in zip(problems, values, strict=True):
        if not math.isfinite(number):
            raise Diverged(f"Diverged in {where}: the tensor {problem}.")
