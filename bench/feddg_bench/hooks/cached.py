"""What stands in for the images and the backbone while a run reads cached features.

Both refuse any use that the features can't answer, so a method never computes something else unawares.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from feddg_bench.errors import NeedsPixels


def _refuse(*_: object) -> NoReturn:
    raise NeedsPixels("reads or changes pixels")


class CachedImages:
    """A batch of images that can be counted, indexed, concatenated and given to the network."""

    def __init__(self, features: Tensor, side: int) -> None:
        self.features, self.side = features, side

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), 3, self.side, self.side])

    @property
    def device(self) -> torch.device:
        return self.features.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, chosen: Any) -> "CachedImages":
        if isinstance(chosen, tuple) or (features := self.features[chosen]).ndim != 2:
            _refuse()
        return CachedImages(features, self.side)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "CachedImages":
        if function is not torch.cat or any([*args[1:], *(kwargs or {}).values()]):
            _refuse()
        if not all(isinstance(batch, cls) for batch in args[0]):
            _refuse()
        return cls(torch.cat([batch.features for batch in args[0]]), args[0][0].side)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __setitem__ = _refuse


class AbsentBackbone(nn.Module):
    """A backbone that was not built. All that is known of it is the width of its features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width

    def was_reached(self) -> bool:
        """Whether anything has asked for one of its members since the last call, even to list its layers."""
        return vars(self).pop("_reached", False)

    def __getattribute__(self, name: str) -> Any:
        if name not in ("was_reached", "__dict__", "__class__"):
            vars(self)["_reached"] = True
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NeedsPixels("uses the backbone's layers")
