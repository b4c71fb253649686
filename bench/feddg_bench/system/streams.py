"""Random streams that follow from (seed, purpose, round, client) alone.

Recipes therefore share their draws, and a resumed run needs no saved generator.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_SPARE: list[np.random.MT19937] = []
"""Generators to stand in for NumPy's. Copying its state out and in would take a twentieth of a short run."""


def _number(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])


def generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(_number(*key))


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which hooks and dropout draw from, and put them back afterwards."""
    number = _number(*key)
    accelerator = getattr(torch, device.type) if device and device.type != "cpu" else None
    saved = random.getstate(), get_bit_generator(), torch.get_rng_state()
    saved_on_device = accelerator.get_rng_state(device) if accelerator else None
    random.seed(number)
    set_bit_generator(stand_in := _SPARE.pop() if _SPARE else np.random.MT19937())
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if accelerator:
        accelerator.manual_seed(number)
    try:
        yield
    finally:
        random.setstate(saved[0])
        set_bit_generator(saved[1])
        _SPARE.append(stand_in)
        torch.set_rng_state(saved[2])
        if accelerator:
            accelerator.set_rng_state(saved_on_device, device)
