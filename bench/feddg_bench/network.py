"""The classifier that every method starts from."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from feddg_bench.memo import TrunkMemo


def _forward_features(backbone: Any, inputs: Tensor) -> Tensor:
    return backbone.forward_features(inputs)


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
        return images * self.std + self.mean


class Network(nn.Module):
    """RGB images in [0, 1] → `preprocess` → `normalize` → `backbone` → `head` → logits.

    Only the backbone runs in bf16, so a method's own arithmetic is always float32.
    """

    def __init__(
        self,
        backbone: nn.Module,
        normalize: Normalize,
        features: int,
        classes: int,
        frozen: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.preprocess: Any = nn.Identity()
        self.normalize = normalize
        self.backbone: Any = backbone
        self.head: Any = nn.Linear(features, classes)
        self._frozen = [backbone.get_submodule(name).requires_grad_(False) for name in frozen]
        self._memo = TrunkMemo()
        self._bf16 = False
        self._compiled: Any = None

    def _configure(self, bf16: bool, compile: bool) -> None:
        self._bf16 = bf16
        self._compiled = torch.compile(_forward_features) if compile else None

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in eval mode, so their BatchNorm statistics are frozen too."""
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        return self.pool(self.feature_map(images))

    def feature_map(self, images: Tensor) -> Tensor:
        inputs = self.normalize(self.preprocess(images)).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._bf16):
            if (remembered := self._memo.forward_features(self.backbone, inputs)) is not None:
                return remembered.float()
            return ((self.training and self._compiled) or _forward_features)(self.backbone, inputs).float()

    def pool(self, feature_map: Tensor) -> Tensor:
        return self.backbone.forward_head(feature_map)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
