"""The networks that a run starts from, and what in them is trained."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from feddg_bench.config.plugins import backbone_code
from feddg_bench.config.settings import Settings
from feddg_bench.data.class_words import as_words
from feddg_bench.errors import InputError
from feddg_bench.hooks.cached import AbsentBackbone
from feddg_bench.hooks.network import Network, Normalize, batch_norms, configure, forward_features
from feddg_bench.hooks.parts import Method
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.hooks.views import Setup
from feddg_bench.models.adapters import Adapter, add_lora
from feddg_bench.models.backbones import build_backbone, normalization
from feddg_bench.models.freezing import freeze, unchanging
from feddg_bench.models.local import local_names
from feddg_bench.models.text import ClipText, TextHead, prompts
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.records import FrozenPart
from feddg_bench.system import streams


class Models(NamedTuple):
    classifier: Network
    auxiliary: Any
    local: list[str]
    """The classifier's tensors that stay on the clients."""
    frozen: Tensors
    """The tensors that the settings freeze, and that the method leaves as they are."""
    taken_over: list[str]
    """The tensors that the settings freeze, and that the method changes, removes or keeps local."""
    needs_backbone: bool
    """Whether the method's build replaced the backbone, or used one that was left out."""
    own_backbone: str
    """Describes the backbone if the method has replaced it, or trains some of it that the settings freeze."""

    def frozen_part(self) -> FrozenPart | None:
        return FrozenPart(sha256=digest(self.frozen), without=self.taken_over) if self.frozen else None


def build_models(
    method: Method,
    spec: RunSpec,
    weights: Path | None,
    with_auxiliary: bool = True,
    cached_width: int | None = None,
) -> Models:
    """Build the method's untrained classifier and auxiliary network, on the CPU."""
    settings = spec.settings
    classes = spec.data.class_words or list(map(as_words, spec.data.classes))
    setup = Setup(settings, spec.clients, classes, ClipText(weights) if settings.head == "text" else None)
    model = build_network(spec, weights, cached_width)
    before = {name: tensor.clone() for name, tensor in unchanging(model).items()}
    helper = method.auxiliary() if with_auxiliary else None
    backbone = model.backbone
    if cached_width:
        frozen_weights = []
        backbone.was_reached()  # Asking resets it, so that only the method's own use counts below.
    else:
        frozen_weights = [weight for weight in backbone.parameters() if not weight.requires_grad]
    try:
        with streams.seeded(spec.seed, "build auxiliary"):
            auxiliary = helper.build(model, setup).eval() if helper else None
        with streams.seeded(spec.seed, "build"):
            model = method.build(model, setup)
    except ValueError as error:
        raise InputError(f"{spec.method.label} can't run: {str(error).rstrip('.')}.") from error
    if not isinstance(model, Network):
        raise InputError(f"{spec.method.name}.build must return the model.")
    used_absent_backbone = bool(cached_width) and backbone.was_reached()
    if settings.freeze_bn and not batch_norms(model.backbone):
        raise InputError(f"freeze_bn has no use: {settings.backbone} has no BatchNorm layer.")
    local = local_names(model, method)
    frozen = {
        name: tensor
        for name, tensor in unchanging(model).items()
        if name in before and name not in local and torch.equal(tensor, before[name])
    }
    replaced = model.backbone is not backbone and backbone not in model.backbone.modules()
    unfrozen = any(weight.requires_grad for weight in frozen_weights)
    return Models(
        classifier=model,
        auxiliary=auxiliary,
        local=local,
        frozen=frozen,
        taken_over=sorted(before.keys() - frozen.keys()),
        needs_backbone=used_absent_backbone or model.backbone is not backbone,
        own_backbone=_describe_backbone(model) if replaced or unfrozen else "",
    )


def _describe_backbone(model: Network) -> str:
    weights = list(model.backbone.parameters())
    total, trained = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
    return f"{type(model.backbone).__name__}, in which {trained:,} of {total:,} parameters train"


def build_network(spec: RunSpec, weights: Path | None, cached_width: int | None = None) -> Network:
    """Build what the settings describe, before a method changes it. `cached_width` omits the backbone."""
    settings = spec.settings
    frozen = [""]  # The names of the backbone's frozen layers. The empty name is the whole backbone.
    with streams.seeded(spec.seed, "init"):
        if settings.train == "all":
            backbone, width = build_backbone(settings, weights)
            frozen = freeze(backbone, settings.freeze)
        elif cached_width:
            backbone, width = AbsentBackbone(cached_width), cached_width
        else:
            backbone, width = copy.deepcopy(frozen_backbone(settings, weights))
        normalize = Normalize([], []) if cached_width else Normalize(**normalization(settings, weights))
        model = Network(backbone, normalize, width, len(spec.data.classes), frozen, settings.head_init)
        if settings.train == "adapter":
            model.feature_adapter = Adapter(width)
        elif settings.train == "lora":
            add_lora(backbone, settings)
        if settings.head == "text":
            text = ClipText(weights)
            texts = text.features(prompts(settings.prompt, spec.data.class_words))
            model.head = TextHead(texts, text.logit_scale)
    configure(model, forward_features, settings.freeze_bn)
    return model


def frozen_backbone(settings: Settings, weights: Path | None) -> tuple[Any, int]:
    """Return the one copy of a wholly frozen backbone, with its width. Don't change it."""
    plain = Settings(backbone=settings.backbone, image_size=settings.image_size)
    return _frozen_backbone(plain, weights, backbone_code(settings.backbone))


@lru_cache(maxsize=1)
def _frozen_backbone(settings: Settings, weights: Path | None, code: str | None) -> tuple[Any, int]:
    # Random weights too are the same for every seed, so that all runs share their features.
    with streams.seeded("frozen backbone"):
        backbone, width = build_backbone(settings, weights)
    return backbone.requires_grad_(False), width
