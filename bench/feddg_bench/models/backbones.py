"""Backbones, and where their starting weights come from."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch import Tensor, nn

from feddg_bench.config import plugins
from feddg_bench.config.own_backbones import own_backbone
from feddg_bench.config.plugins import backbone_code
from feddg_bench.config.settings import CLIP, Settings
from feddg_bench.config.values import content_name
from feddg_bench.data.cache import read_note, write_note
from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.parts import Backbone
from feddg_bench.hooks.tensors import Tensors, to_bytes
from feddg_bench.models.clip import about_clip, clip_folder, clip_name, image_tower, packed_clip
from feddg_bench.models.own import build_own
from feddg_bench.models.timm_sources import registered_name, require_trained_activation
from feddg_bench.models.weights import load_backbone
from feddg_bench.system.files import file_digest, json_digest, write_atomically

log = logging.getLogger(__name__)

SMALL_CNN = "small-cnn"
_IMAGENET: dict[str, tuple[float, ...]] = {"mean": Backbone.mean, "std": Backbone.std}


class SmallCNN(nn.Module):
    """The demo's backbone, with as much of a timm model's interface as `Network` uses."""

    def __init__(self) -> None:
        super().__init__()
        self.feature_info = [{"module": f"layer{number}"} for number in (1, 2, 3)]
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(nn.Conv2d(a, b, 3, stride, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in ((3, 16, 2), (16, 32, 1), (32, 64, 2))
        )

    def forward_features(self, images: Tensor) -> Tensor:
        return self.layer3(self.layer2(self.layer1(images)))

    def forward_head(self, feature_map: Tensor) -> Tensor:
        return feature_map.mean((2, 3))


def full_name(settings: Settings) -> str:
    """Return the backbone's name with the tag of its weights, because timm's default tag can change."""
    if settings.has_clip:
        return clip_name(settings.backbone)
    if settings.backbone.removeprefix("timm/").lower() == SMALL_CNN:
        if settings.pretrained and not settings.weights:
            raise InputError(f"{SMALL_CNN} has no pretrained weights. Add --set pretrained=false.")
        return SMALL_CNN
    import timm

    name = registered_name(settings.backbone)
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known = [SMALL_CNN, *plugins.backbones, *timm.list_models()]
        raise InputError(str(unknown("backbone", architecture, known)).split(" Valid:")[0])
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise unknown("backbone", name, tagged)
    if settings.pretrained or settings.weights:
        require_trained_activation(name)
    if settings.pretrained and not settings.weights and not tag:
        default = timm.get_pretrained_cfg(architecture)
        return f"{architecture}.{default.tag}" if default and default.tag else architecture
    return name


def _create(settings: Settings, pretrained: bool = False, **options: Any) -> Any:
    if settings.backbone == SMALL_CNN:
        return SmallCNN()
    if own := own_backbone(settings.backbone):
        return build_own(own, settings.image_size)
    import timm

    config = timm.get_pretrained_cfg(settings.backbone)
    size: dict[str, Any] = {"img_size": settings.image_size} if config and config.fixed_input_size else {}
    return timm.create_model(settings.backbone, pretrained=pretrained, num_classes=0, **size, **options)


def _as_timm_loads(settings: Settings, state: Tensors) -> Tensors:
    """Pass a state through timm's loader, which renames tensors and resamples them for the image size."""
    if settings.backbone == SMALL_CNN or own_backbone(settings.backbone):
        return state
    # timm passes over missing tensors in silence, so we take what it would load, and check that ourselves.
    with patch.object(nn.Module, "load_state_dict") as load:
        load.return_value = SimpleNamespace(missing_keys=[], unexpected_keys=[])
        with contextlib.suppress(Exception):  # Its filters fail in many ways on another network's state.
            _create(settings, pretrained=True, pretrained_cfg_overlay={"state_dict": dict(state)})
    return load.call_args.args[0] if load.called else state


def normalization(settings: Settings, weights: Path | None) -> dict[str, tuple[float, ...]]:
    """Return the mean and deviation that the backbone was pretrained with."""
    if settings.has_clip:
        return about_clip(weights).model_dump(include={"mean", "std"})
    if settings.backbone == SMALL_CNN:
        return _IMAGENET
    if own := own_backbone(settings.backbone):
        return {"mean": own.mean, "std": own.std}
    import timm

    config = timm.get_pretrained_cfg(settings.backbone)
    return {"mean": config.mean, "std": config.std} if config else _IMAGENET


def fetch_weights(settings: Settings, cache: Path) -> Path | None:
    """Put the starting weights in the cache, so that workers need neither a network nor the user's file."""
    if not settings.weights and (not settings.pretrained or own_backbone(settings.backbone)):
        return None
    if folder := clip_folder(settings):
        key = [content_name(folder), *([file_digest(settings.weights)] if settings.weights else [])]
    else:
        key = [settings.backbone, file_digest(settings.weights) if settings.weights else "pretrained"]
    if code := backbone_code(settings.backbone):
        key.append(code)
    path = cache / "backbones" / f"{json_digest([*key, settings.image_size])[:24]}.safetensors"
    note = path.with_suffix(".note")
    noted_checksum = read_note(note)
    checksum = file_digest(path) if path.exists() else None
    # A file with no noted checksum is trusted: a machine without a network couldn't fetch it again.
    damaged = checksum and noted_checksum and checksum != noted_checksum
    if damaged:
        log.warning(f"The cached weights '{path}' are damaged, and are made again.")
    if damaged or not checksum:
        write_atomically(path, _starting_weights(settings))
        checksum = file_digest(path)
    if checksum != noted_checksum:
        write_note(note, checksum)
    return path


def _starting_weights(settings: Settings) -> bytes:
    if settings.weights and not settings.has_clip:
        backbone = _create(settings)
        load_backbone(backbone, settings.backbone, settings.weights, partial(_as_timm_loads, settings))
        return to_bytes(backbone.state_dict())
    if not (folder := clip_folder(settings)):
        return _download(settings)
    try:
        return packed_clip(settings)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"open_clip can't load the model in '{folder}' ({_cause(error)}).") from error


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and those that it was raised for."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _download(settings: Settings) -> bytes:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError

    log.info(f"Fetching the pretrained weights of {settings.backbone}.")
    local = f"--set backbone={CLIP}FOLDER" if settings.has_clip else "--set weights=FILE"
    try:
        if settings.has_clip:
            return packed_clip(settings)
        return to_bytes(_create(settings, pretrained=True).state_dict())
    except InputError:
        raise
    except Exception as error:
        for cause in _chain(error):  # open_clip wraps the Hub's errors in its own.
            if isinstance(cause, GatedRepoError):
                raise InputError(
                    f"The weights of {settings.backbone} are gated. Accept their terms on the model's page at"
                    " Hugging Face, and set HF_TOKEN to an access token of that account. Or give a local"
                    f" copy with {local}."
                ) from error
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(
                    cause.errno, cause.strerror, cause.filename or constants.HF_HUB_CACHE
                ) from error
        raise InputError(
            f"The weights of {settings.backbone} could not be fetched ({_cause(error)}). Nothing is used in"
            " their place. Run this command with --dry-run on a machine that has a network, and copy its"
            f" cache's folder `backbones` here. Or give a local copy with {local}. Results with another --set"
            " backbone=NAME are not comparable."
        ) from error


def _load_cached(backbone: nn.Module, weights: Path) -> None:
    try:
        backbone.load_state_dict(safetensors.torch.load_file(weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise InputError(f"The cached weights '{weights}' are damaged. Delete that file.") from error


def build_backbone(settings: Settings, weights: Path | None) -> tuple[Any, int]:
    """Build the backbone, and find the width of its features. `weights` is what `fetch_weights` returned."""
    if settings.has_clip:
        assert weights
        return image_tower(weights).eval(), about_clip(weights).width
    try:
        backbone = _create(settings)
        # Before any pass, because a network may cache what it derives from its weights, as LeViT does.
        if weights:
            _load_cached(backbone, weights)
        with torch.no_grad():
            blank = torch.zeros(1, 3, settings.image_size, settings.image_size)
            feature_map = backbone.eval().forward_features(blank)
            if not isinstance(feature_map, Tensor):
                raise InputError(
                    f"{settings.backbone} ends in several feature maps, and methods need one. Choose another"
                    " backbone, or wrap it in a `Backbone` of your own that pools them."
                )
            width = backbone.forward_head(feature_map).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{settings.backbone} can't take image_size={settings.image_size}: {error}"
        ) from error
    return backbone, width
