"""The numbers that hooks log during one client's round."""

import math
from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from feddg_bench.errors import RunError
from feddg_bench.hooks.views import TRAIN_LOSS

MAX_NAMES = 50


class Logbook:
    """Counts the steps and sums what is logged. Sums stay on the device, so that no step waits for it."""

    def __init__(self) -> None:
        self.steps = 0
        self._sums: dict[str, Any] = {}
        self._counts = Counter[str]()
        self._step_with_a_loss = -1

    def begin_training(self, optimizer: Optimizer) -> None:
        """Count this optimiser's steps. A loss that was logged before, in a survey, is no training loss."""
        optimizer.register_step_post_hook(self._count_step)
        self._sums.pop(TRAIN_LOSS, None)
        self._counts[TRAIN_LOSS], self._step_with_a_loss = 0, -1

    def _count_step(self, *_: object) -> None:
        self.steps += 1

    def log(self, name: str, value: Tensor | float) -> None:
        too_many = name not in self._sums and len(self._sums) >= MAX_NAMES
        if too_many or not isinstance(name, str) or not name:
            raise RunError(f"client.log takes up to {MAX_NAMES} names, each a text, and got {name!r}.")
        if isinstance(value, Tensor) and value.numel() != 1:
            raise RunError(f"client.log takes one number, and {name} has the shape {tuple(value.shape)}.")
        if name == TRAIN_LOSS:
            # Only a step's first loss counts. Further passes, as in SAM, are at other weights.
            if self._step_with_a_loss == self.steps:
                return
            self._step_with_a_loss = self.steps
        number = value.detach().float() if isinstance(value, Tensor) else float(value)
        self._sums[name] = self._sums.get(name, 0.0) + number
        self._counts[name] += 1

    def means(self) -> dict[str, float | None]:
        """Each name's mean. One that is not finite is None, which JSON can hold."""
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
