"""Settings in a paper's words."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feddg_bench.config.values import as_text, is_content_name
from feddg_bench.results.rows import Row

_Phrase = str | Mapping[Any, str] | Callable[[Any], str]
"""A text with {} for the value, a text for each value that is worth a word, or a function of the value."""

TOPICS: dict[str, dict[str, _Phrase]] = {
    "Data": {
        "fixed_split": {True: "the data's own roles"},
        "sources": "training on {}",
        "val_domains": "validating on {}",
        "val_share": "a share of {} of each source for validation",
        "test_share": "a share of {} of each source for testing",
        "copies": {
            "skip": "exact copies of training images not scored",
            "score": "any exact copies of training images scored too",
        },
    },
    "Clients": {
        "clients": "{} in all",
        "clients_per_domain": lambda count: f"{count} for each source domain",
        "clients_per_round": lambda count: f"{count or 'all'} in each round",
        "client_dropout": "each missing a round with probability {}",
        "domain_mix": "a share of {} of each domain spread over all clients",
        "label_skew": "class shares from a Dirichlet distribution with α = {}",
    },
    "Model": {
        "backbone": "{}",
        "pretrained": {True: "pretrained", False: "from random weights"},
        "weights": "weights from a file ({})",
        "image_size": "images of {} pixels",
        "train": {
            "head": "frozen, with only the head trained",
            "adapter": "frozen, with a trained adapter",
            "lora": "frozen, with LoRA",
        },
        "lora_rank": "rank {}",
        "lora_merge": {"factors": "LoRA's factors averaged apart", "fixed_a": "LoRA's first factor fixed"},
        "freeze": "{} frozen",
        "freeze_bn": {True: "BatchNorm's statistics frozen"},
        "head": {"linear": "a linear head", "text": "classes by their texts"},
        "head_init": {"zero": "the head starting at zero"},
        "prompt": "the prompt “{}”",
    },
    "Training": {
        "rounds": "{} round(s)",
        "local_epochs": "{} local epoch(s) in each",
        "local_steps": "{} local step(s) in each",
        "batch_size": "batches of {}",
        "last_batch": {"keep": "an epoch's short batch kept"},
        "augmentation": {
            "paper": "random crops, flips, colour jitter and greyscale",
            "crop": "random crops",
            "none": "no augmentation",
        },
        "views": "{} fixed augmented views of each image",
    },
    "Optimiser": {
        "optimizer": {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"},
        "lr": "learning rate {}",
        "lr_schedule": {
            "step": "a tenth of the rate in the last fifth of the rounds",
            "constant": "no schedule",
            "cosine": "a cosine schedule",
        },
        "head_lr_factor": lambda factor: f"{factor:g} times the rate for the head" if factor != 1 else "",
        "momentum": "momentum {}",
        "beta1": "β1 = {}",
        "beta2": "β2 = {}",
        "eps": "ε = {}",
        "weight_decay": lambda decay: f"weight decay {decay:g}" if decay else "no weight decay",
        "reset_optimizer": {True: "its state reset in each round", False: "its state kept between rounds"},
    },
    "Validation": {
        "val_mean": {"by_size": "the clients' mean by size", "equal": "the clients' plain mean"},
        "val_ties": {
            "later": "a tie going to the later round",
            "earlier": "a tie going to the earlier round",
        },
    },
}
_PHRASES = {name: phrase for topic in TOPICS.values() for name, phrase in topic.items()}
_NAMES = {
    "lr": "learning rate",
    "head_lr_factor": "rate factor of the head",
    "lora_rank": "LoRA's rank",
}


def in_order(settings: Iterable[str]) -> list[str]:
    """Put the shared settings before the parts'. A stored plan lists them in another order than a new one."""
    return sorted(settings, key=lambda name: ("." in name, name))


def name_in_words(setting: str) -> str:
    """Name a shared setting, or a part's by its field."""
    return _NAMES.get(setting) or setting.rpartition(".")[2].replace("_", " ")


def in_words(setting: str, value: Any) -> str:
    """Say what a shared setting is. Empty where there is nothing to say, as for one that is off."""
    phrase = _PHRASES.get(setting, "")
    if callable(phrase):
        return phrase(value)
    if isinstance(phrase, Mapping):
        return phrase.get(value, "")
    return phrase.replace("{}", value_text(value), 1) if value else ""


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(value_text, value))
    if is_content_name(value):
        return value[: value.rfind(":") + 9]
    return f"{value:.12g}" if isinstance(value, float) else as_text(value)


def name_within(row: Row, setting: str) -> str:
    """Name a setting, with its part's title if the row has several parts with settings."""
    part = setting.rpartition(".")[0]
    titles = {each.name: each.title for each in row.parts if each.settings}
    start = f"{titles[part]}'s " if part in titles and len(titles) > 1 else ""
    return start + name_in_words(setting)
