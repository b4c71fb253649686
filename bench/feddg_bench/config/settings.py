"""The settings that every method has, and which of them a fair table must hold equal."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_CLIENTS = 10_000
CLIP = "clip:"
"""What the name of a CLIP backbone starts with."""


def _layer_names(value: object) -> object:
    """Put them in one order, so that the order in which they were typed changes no id."""
    return sorted({str(name).strip() for name in value} - {""}) if isinstance(value, list | tuple) else value


def _with_one_gap(prompt: str) -> str:
    if prompt.count("{}") != 1:
        raise ValueError("it needs {} once, where the class's name goes")
    return " ".join(prompt.split())


class Settings(BaseModel):
    """The settings of a run that belong to no part. The defaults are the GA paper's protocol."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rounds: Annotated[int, Field(ge=1, le=100_000)] = 40
    local_epochs: Annotated[int, Field(ge=1, le=1000)] | None = 5
    local_steps: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    batch_size: Annotated[int, Field(ge=2)] = 16
    optimizer: Literal["sgd", "adamw", "adam"] = "sgd"
    lr: Annotated[float, Field(gt=0)] = 1e-3
    head_lr_factor: Annotated[float, Field(gt=0)] = 1.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    reset_optimizer: bool = False
    backbone: str = "resnet18.tv_in1k"
    pretrained: bool = True
    weights: Path | None = None
    freeze: Annotated[tuple[str, ...], BeforeValidator(_layer_names)] = ()
    image_size: Annotated[int, Field(ge=8, le=1024)] = 224
    augmentation: Literal["paper", "crop", "none"] = "paper"
    precision: Literal["auto", "fp32", "bf16"] = "fp32"
    track_target: bool = True
    clients_per_domain: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 1
    clients_per_round: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    domain_mix: Annotated[float, Field(ge=0, le=1)] = 0.0
    lr_schedule: Literal["step", "constant", "cosine"] = "step"
    freeze_bn: bool = False
    train: Literal["all", "head", "adapter", "lora"] = "all"
    lora_rank: Annotated[int, Field(ge=1, le=1024)] = 8
    lora_merge: Literal["factors", "fixed_a"] = "factors"
    views: Annotated[int, Field(ge=0, le=100)] = 0
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    label_skew: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    metric: Literal["accuracy", "macro-f1", "balanced-accuracy"] = "accuracy"
    sources: tuple[str, ...] = ()
    val_domains: tuple[str, ...] = ()
    fixed_split: bool = False
    head: Literal["linear", "text"] = "linear"
    prompt: Annotated[str, AfterValidator(_with_one_gap)] = "a photo of a {}."
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    eps: Annotated[float, Field(gt=0)] = 1e-8
    last_batch: Literal["drop", "keep"] = "drop"
    val_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    val_mean: Literal["by_size", "equal"] = "by_size"
    val_ties: Literal["later", "earlier"] = "later"
    copies: Literal["skip", "score"] = "score"  # Every preset skips them.
    client_dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    head_init: Literal["random", "zero"] = "random"

    @property
    def has_clip(self) -> bool:
        return self.backbone.lower().startswith(CLIP)

    def learning_rate(self, round: int) -> float:
        """The scheduled rate of a round. `step` gives a tenth of `lr` in the last fifth of the rounds."""
        if self.lr_schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * round / self.rounds)) / 2
        return self.lr * (0.1 if self.lr_schedule == "step" and 5 * round >= 4 * self.rounds else 1.0)


PER_ROW_SETTINGS = (
    "optimizer", "lr", "lr_schedule", "head_lr_factor", "momentum", "weight_decay", "reset_optimizer",
    "batch_size", "lora_rank", "beta1", "beta2", "eps", "prompt",
)  # fmt: skip
"""A recipe may carry these, and they may differ between the rows of a table."""

_ALWAYS_IN_IDS = (
    "rounds", "local_epochs", "local_steps", "batch_size", "optimizer", "lr", "head_lr_factor", "momentum",
    "weight_decay", "reset_optimizer", "backbone", "pretrained", "weights", "freeze", "image_size",
    "augmentation", "precision", "track_target", "clients_per_domain", "clients_per_round", "domain_mix",
)  # fmt: skip
"""Ids leave out any other setting while it has its default. So a new setting changes no stored run's id."""
_OMITTED_DEFAULTS = {
    name: field.default for name, field in Settings.model_fields.items() if name not in _ALWAYS_IN_IDS
}


def as_stored(settings: Settings) -> dict[str, Any]:
    """The settings as records hold them and ids hash them."""
    unchanged = {name for name, default in _OMITTED_DEFAULTS.items() if getattr(settings, name) == default}
    return settings.model_dump(mode="json", exclude=unchanged)


def row_settings(settings: Settings) -> dict[str, Any]:
    """The settings that tell apart two rows of one table."""
    # With a fixed number of steps, a larger batch is a larger budget.
    budget = ["batch_size"] if settings.local_steps else []
    return {name: getattr(settings, name) for name in PER_ROW_SETTINGS if name not in budget}


def table_settings(settings: Settings) -> dict[str, Any]:
    """The settings that all rows of a table share. Tracking the target changes no training."""
    free = {*row_settings(settings), "track_target"}
    return {name: value for name, value in as_stored(settings).items() if name not in free}


def unused_settings(settings: Settings) -> dict[str, str]:
    """Name the settings that have no effect, each with the setting that is the cause."""
    train = f"train={settings.train}"
    other_optimizers = ["beta1", "beta2", "eps"] if settings.optimizer == "sgd" else ["momentum"]
    causes = dict.fromkeys(other_optimizers, f"optimizer={settings.optimizer}")
    if settings.train != "lora":
        causes |= dict.fromkeys(["lora_rank", "lora_merge"], train)
    if settings.train != "all":
        causes |= dict.fromkeys(["freeze", "freeze_bn"], train)
    if settings.train not in ("head", "adapter"):
        causes["views"] = train
    if settings.clients_per_round == 1:
        causes["client_dropout"] = "clients_per_round=1"
    if settings.head != "text":
        causes["prompt"] = f"head={settings.head}"
    else:
        causes["head_init"] = "head=text"
    if settings.has_clip:
        causes["pretrained"] = f"backbone={settings.backbone}"
    return causes


def backbone_fields(backbone: str) -> dict[str, str]:
    """The fields in the text of a user's own backbone, such as `labnet:width=96`. Any other has none."""
    pairs = (piece.partition("=") for piece in re.split(r":(?=\w+=)", backbone)[1:])
    return {name.lower(): value for name, _, value in pairs}


def has_roles(settings: Settings) -> bool:
    """Tell whether any domain's role is fixed, where the plain protocol leaves each out in turn."""
    return bool(settings.sources or settings.val_domains or settings.fixed_split)


def tests_in_domain(settings: Settings) -> bool:
    """Tell whether the sources' test images, if they have any, are scored."""
    return has_roles(settings) or bool(settings.test_share)


def batches_per_epoch(settings: Settings, images: int, size: int) -> int:
    """Count an epoch's batches. A last batch of one image is always dropped, as BatchNorm needs two."""
    return max(1, images // size + (settings.last_batch == "keep" and images % size > 1))
