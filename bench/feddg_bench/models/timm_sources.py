"""timm's names for weights: those with `hf-hub:` or `local-dir:`, and those that build the wrong network.

A run's id must fix its weights, and a repository or a folder can change. So a name with a source either
stands for weights that timm registers, or is refused with the settings that load them from their file.
"""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from feddg_bench.errors import InputError, first_few, missing
from feddg_bench.system.text import MAX_NESTED_BYTES, read_text

_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
_SUFFIXES = (".safetensors", ".pth", ".pth.tar", ".pt", ".bin")
_UNNOTED_QUICKGELU = "vit_base_patch16_clip_224.dfn2b"
"""open_clip registers these weights with QuickGELU. timm has neither a note nor a tag for that."""


def registered_name(name: str) -> str:
    """Return a backbone's name without its source, if timm's register is the place to look it up."""
    import timm

    if name.startswith("local-dir:"):
        raise _folder_refusal(Path(name.removeprefix("local-dir:")).expanduser())
    repository = re.sub("^hf[-_]hub:", "", name)
    if repository == name and "/" not in name.removeprefix("timm/"):
        return name.removeprefix("timm/")
    registered = repository.removeprefix("timm/")
    if (
        registered in timm.list_pretrained()
        and timm.get_pretrained_cfg_value(registered, "hf_hub_id") == repository
    ):
        return registered
    if (path := Path(name).expanduser()).is_dir():
        raise _folder_refusal(path)
    if path.is_file():
        raise InputError(
            f"'{name}' is a file. Give it as --set weights=FILE, and its architecture as the backbone."
        )
    repository, _, revision = repository.partition("@")
    folder = repository.rpartition("/")[2]
    fetch = ["hf", "download", repository]
    if revision:
        fetch += ["--revision", revision]
    fetch += ["--local-dir", folder]
    raise InputError(
        f"'{name}' is not among the weights that timm registers. If it is a timm model on Hugging Face,"
        f" fetch it with `{shlex.join(fetch)}`. Then --set {shlex.quote(f'backbone=local-dir:{folder}')}"
        " tells you the settings that load it."
    )


def require_trained_activation(name: str) -> None:
    """Refuse a name under which timm builds GELU for weights that were trained with QuickGELU."""
    if variant := _quickgelu_variant(name):
        file = "" if "." in variant else " with those weights as --set weights=FILE"
        raise InputError(
            f"The weights of {name} were trained with QuickGELU, but timm builds that name with GELU, which"
            f" gives other features. Use --set backbone={variant}{file}. For weights of your own that were"
            " trained with GELU, name another tag."
        )


def _quickgelu_variant(name: str) -> str | None:
    """Return the name that builds these weights' network, if they need QuickGELU and this one has GELU."""
    import timm

    architecture = name.partition(".")[0].replace("_clip_", "_clip_quickgelu_")
    if name == _UNNOTED_QUICKGELU:
        return architecture
    config = timm.get_pretrained_cfg(name)
    if config and "quickgelu" in str(config.notes).lower() and "quickgelu" not in name:
        return f"{architecture}.{config.tag}"
    return None


def _folder_refusal(folder: Path) -> InputError:
    """Make the error for a folder that timm saved, with the settings that load its weights if any do."""
    import timm

    if not folder.is_dir():
        return missing("model's folder", folder)
    file = folder / "config.json"
    try:
        config = json.loads(read_text(file, MAX_NESTED_BYTES, MAX_NESTED_BYTES))
        architecture, saved = config["architecture"], dict(config.get("pretrained_cfg", config))
        arguments = dict(config.get("model_args") or {})
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        return InputError(f"'{file}' is not the configuration of a timm model: it names no architecture.")
    if not isinstance(architecture, str) or not timm.is_model(architecture):
        return InputError(f"'{file}' names the architecture {architecture!r}, which this timm doesn't have.")
    if changed := _changed_arguments(architecture, arguments):
        return InputError(
            f"'{file}' changes {first_few(changed)} of {architecture}, which no setting can do."
        )

    saved_as = f"{architecture}.{saved.get('tag')}"
    if saved_as in timm.list_pretrained() and (variant := _quickgelu_variant(saved_as)):
        architecture = variant.partition(".")[0]

    # With weights from a file, a tag decides only how images are normalised.
    names = [
        name
        for name in [architecture, *timm.list_pretrained(f"{architecture}.*")]
        if not _quickgelu_variant(name)
        and all(
            list(timm.get_pretrained_cfg_value(name, k) or ()) == saved[k]
            for k in ("mean", "std")
            if k in saved
        )
    ]
    if not names:
        return InputError(
            f"'{file}' normalises images as no registered {architecture} does, and no setting can."
        )
    usual = [folder / name for name in _USUAL_FILES if (folder / name).is_file()]
    files = usual[:1] or [path for path in sorted(folder.iterdir()) if path.name.endswith(_SUFFIXES)]
    if not files:
        return InputError(f"'{folder}' holds no file of weights.")
    weights = files[0] if len(files) == 1 else f"{folder}/FILE"
    return InputError(
        "A folder can't be the backbone, because a run is known by its weights' content. These settings load"
        f" the same weights: --set backbone={names[0]} --set {shlex.quote(f'weights={weights}')}"
    )


def _changed_arguments(architecture: str, arguments: Mapping[str, object]) -> list[str]:
    """Return the saved arguments that make another network than the architecture's own."""
    import timm

    model = timm.create_model(architecture)
    head = getattr(model, "head", None)
    pooling = getattr(head, "global_pool", None) or getattr(model, "global_pool", None)
    defaults = {"in_chans": 3, "global_pool": getattr(pooling, "pool_type", pooling)}
    ours_to_set = ("num_classes", "img_size")
    return [
        name for name, value in arguments.items() if name not in ours_to_set and value != defaults.get(name)
    ]
