"""The classifier that every method starts from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from feddg_bench.errors import NeedsPixels, unknown
from feddg_bench.hooks.cached import AbsentBackbone, CachedImages
from feddg_bench.hooks.tensors import image_layout

BackboneRunner = Callable[[Any, Tensor], Tensor]
"""Takes a backbone and normalised images, and returns the last feature map in float32."""


def forward_features(backbone: Any, inputs: Tensor) -> Tensor:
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
    """RGB images in [0, 1] → `preprocess` → `normalize` → `backbone` → `feature_adapter` → `head` → logits.

    Only the backbone runs in bf16, so a method's own arithmetic is always float32.
    """

    def __init__(
        self,
        backbone: nn.Module,
        normalize: Normalize,
        features: int,
        classes: int,
        frozen: Sequence[str] = (),
        head_init: str = "random",
    ) -> None:
        super().__init__()
        self.preprocess: Any = nn.Identity()
        self.normalize = normalize
        self.backbone: Any = backbone
        self.custom_pool: Any = None
        """A module that turns the last feature map into features, in place of the backbone's own pooling."""
        self.feature_adapter: Any = nn.Identity()
        self._classes, self._head_init = classes, head_init
        self.head: Any = self.new_head(features)
        self._frozen = [backbone.get_submodule(name).requires_grad_(False) for name in frozen]
        self._freeze_bn = False
        self._run_backbone: BackboneRunner = forward_features

    def new_head(self, features: int) -> nn.Linear:
        """Make a linear head for this many features, which starts as the setting `head_init` says."""
        head = nn.Linear(features, self._classes)
        for weight in head.parameters() if self._head_init == "zero" else ():
            nn.init.zeros_(weight)
        return head

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen layers stay in eval mode, so their BatchNorm statistics are frozen too."""
        super().train(mode)
        for layer in [*self._frozen, *(batch_norms(self.backbone) if self._freeze_bn else [])]:
            layer.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        return self.head(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        """Return the head's input, a vector for each image."""
        if isinstance(images, CachedImages) and self.custom_pool is None:
            return self.feature_adapter(images.features)
        return self.pool(self.feature_map(images))

    def feature_map(self, images: Tensor) -> Tensor:
        """Return the backbone's output before pooling."""
        if isinstance(self.backbone, AbsentBackbone):
            raise NeedsPixels("runs the backbone itself")
        inputs = self.normalize(self.preprocess(images))
        return self._run_backbone(self.backbone, inputs.contiguous(memory_format=image_layout(inputs.device)))

    def pool(self, feature_map: Tensor) -> Tensor:
        """Turn a feature map into the head's input."""
        pool = self.backbone.forward_head if self.custom_pool is None else self.custom_pool
        return self.feature_adapter(pool(feature_map))

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that train, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def stage_names(self) -> list[str]:
        """The backbone's stages, from the input on, as timm names them. Empty if it names none."""
        return [stage["module"] for stage in getattr(self.backbone, "feature_info", [])]

    @contextmanager
    def tapped(self, taps: Mapping[str, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        """Within this block, pass the output of each named backbone layer through its function.

        The function works in float32. An unknown name raises ValueError.
        """
        if taps and isinstance(self.backbone, AbsentBackbone):
            raise NeedsPixels("taps the backbone")
        layers = dict(self.backbone.named_modules())
        with ExitStack() as stack:
            for name, tap in taps.items():
                if not name or name not in layers:
                    raise unknown("layer to tap:", name, self.stage_names())
                stack.callback(layers[name].register_forward_hook(partial(_apply_tap, tap)).remove)
            yield

    def output_of(self, layer: str, images: Tensor) -> Tensor:
        """Run the backbone only as far as a named layer, and return that layer's output in float32."""

        def stop(output: Tensor) -> Tensor:
            raise _Reached(output)

        try:
            with self.tapped({layer: stop}):
                self.feature_map(images)
        except _Reached as reached:
            return reached.args[0]
        raise ValueError(f"the backbone never runs its layer {layer}")


class _Reached(Exception):
    """Ends a pass early, and carries a layer's output."""


def _apply_tap(tap: Callable[[Tensor], Tensor], layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    with torch.autocast(output.device.type, enabled=False):
        tapped = tap(output.float())
    return tapped.to(output.dtype)


def batch_norms(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def configure(model: Network, runner: BackboneRunner, freeze_bn: bool) -> None:
    """Give a network the run's choices. They are not a method's to make, so this is no member of it."""
    model._run_backbone, model._freeze_bn = runner, freeze_bn
