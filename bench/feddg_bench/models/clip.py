"""CLIP's weights: from open_clip into one cached file, and from that file into either tower alone."""

import json
import logging
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from feddg_bench.config.settings import CLIP, Settings
from feddg_bench.config.values import CLIP_CONFIG
from feddg_bench.errors import InputError, missing
from feddg_bench.hooks.tensors import Tensors, digest, prefixed, to_bytes
from feddg_bench.store.documents import Frozen

log = logging.getLogger(__name__)

_IMAGE, _TEXT, _ABOUT = "clip-image", "clip-text", "clip"
_PLAIN_TEXT_TOWER = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "proj_bias"}


class About(Frozen):
    """What is known of a CLIP model without loading it."""

    config: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    logit_scale: float
    image_parameters: int
    image_sha256: str
    """Under the names that its tensors have in a `Network`."""
    text_sha256: str

    @property
    def width(self) -> int:
        return self.config["embed_dim"]


class ImageTower(nn.Module):
    """CLIP's image encoder, with as much of a timm model's interface as `Network` uses."""

    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual = visual

    def forward_features(self, images: Tensor) -> Tensor:
        return self.visual(images)

    def forward_head(self, features: Tensor) -> Tensor:
        return features


def require_open_clip() -> None:
    if not find_spec("open_clip"):
        raise InputError("A CLIP backbone needs open_clip. In this project's folder: pip install '.[clip]'")


def clip_name(backbone: str) -> str:
    """Give a typed CLIP backbone its one spelling: a hub repository, or a folder's absolute path."""
    require_open_clip()
    source = backbone[len(CLIP) :].strip().removeprefix("hf-hub:").removeprefix("local-dir:")
    folder = Path(source).expanduser()
    if source and folder.is_dir():
        if not (folder / CLIP_CONFIG).is_file():
            raise missing("description of a CLIP model", folder / CLIP_CONFIG)
        return f"{CLIP}{folder.resolve()}"
    if source.startswith((".", "/", "~")):
        raise missing("folder of a CLIP model", folder)
    if source.count("/") != 1:
        raise InputError(
            f"'{source}' is neither a folder nor a hub repository. Write the backbone like"
            f" {CLIP}timm/vit_base_patch32_clip_224.openai."
        )
    return CLIP + source


def clip_folder(settings: Settings) -> Path | None:
    """The folder that a backbone names, once `clip_name` has spelt it."""
    path = Path(settings.backbone.removeprefix(CLIP))
    return path if settings.has_clip and path.is_absolute() else None


def packed_clip(settings: Settings) -> bytes:
    """Load a model through open_clip, and return the content of its file in the cache."""
    import open_clip

    folder = clip_folder(settings)
    source = f"local-dir:{folder}" if folder else f"hf-hub:{settings.backbone.removeprefix(CLIP)}"
    config = open_clip.get_model_config(source)
    _require_plain(config)
    if (own_size := config["vision_cfg"].get("image_size", 224)) not in (
        side := settings.image_size,
        [side] * 2,
    ):
        log.warning(
            f"{settings.backbone} is for {own_size} pixels, and its positions are resampled for {side}."
        )
        config["vision_cfg"]["image_size"] = side
    # Without require_pretrained, open_clip goes on with random weights when it finds none.
    model = open_clip.create_model(
        source,
        force_image_size=side,
        load_weights=not settings.weights,
        require_pretrained=not settings.weights,
    )
    if settings.weights:
        _load_checkpoint(model, settings.weights)
    inputs = model.visual.preprocess_cfg
    (height, width), resizing = inputs["size"], (inputs["interpolation"], inputs["resize_mode"])
    if height != width or resizing != ("bicubic", "shortest"):
        raise _unsupported("its input is not a centre crop, resized with bicubic")
    tower = ImageTower(model.visual)
    text = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("visual.")}
    about = About(
        config=config,
        mean=inputs["mean"],
        std=inputs["std"],
        image_size=width,
        logit_scale=model.logit_scale.exp().item(),
        image_parameters=sum(map(Tensor.numel, tower.parameters())),
        image_sha256=digest(tower.state_dict(prefix="backbone.")),
        text_sha256=digest(text),
    )
    tensors = prefixed(_IMAGE, tower.state_dict()) | prefixed(_TEXT, text)
    return to_bytes(tensors, {_ABOUT: about.model_dump_json()})


def _load_checkpoint(model: nn.Module, file: Path) -> None:
    import open_clip

    try:
        open_clip.load_checkpoint(model, str(file))
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"open_clip can't load '{file}' into this model: {cause}") from error


def _require_plain(config: dict[str, Any]) -> None:
    """Refuse a model whose text can't be cut after its end token, or whose towers aren't open_clip's own."""
    others = config.keys() - {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
    others |= config["text_cfg"].keys() - _PLAIN_TEXT_TOWER
    others |= config["vision_cfg"].keys() & {"timm_model_name", "output_tokens", "attentional_pool"}
    if others:
        raise _unsupported(f"its description has {', '.join(sorted(others))}")


def _unsupported(reason: str) -> InputError:
    return InputError(f"Only models of OpenAI's design can be a CLIP backbone, and {reason}.")


def about_clip(file: Path | None) -> About:
    """Read the description from a cached or an exported model."""
    assert file
    with safetensors.safe_open(file, "pt") as opened:
        return About.model_validate(json.loads(opened.metadata()[_ABOUT]))


def is_exported(file: Path) -> bool:
    """Whether the image tower's weights are among those of a trained model, and not under their own names."""
    with safetensors.safe_open(file, "pt") as opened:
        return not any(name.startswith(_IMAGE) for name in opened.keys())  # noqa: SIM118


def image_tower(file: Path) -> ImageTower:
    """Load the image tower. That of an exported model is zero until the model's state is loaded."""
    tower = ImageTower(_without_weights(file).visual)
    state = _tensors(file, _IMAGE) or {
        name: torch.zeros_like(tensor, device="cpu") for name, tensor in tower.state_dict().items()
    }
    tower.load_state_dict(state, assign=True)
    return tower


@lru_cache(maxsize=2)
def text_tower(file: Path, sha256: str, device: torch.device) -> Any:
    """Load open_clip's model without its image tower, frozen. `sha256` tells a file's versions apart."""
    model = _without_weights(file)
    del model.visual, model.attn_mask
    model.load_state_dict(_tensors(file, _TEXT), assign=True)
    return model.to(device).requires_grad_(False).eval()


def for_export(file: Path, with_text: bool) -> tuple[Tensors, dict[str, str]]:
    """The tensors and metadata that an exported model needs beside its own state."""
    tensors = prefixed(_TEXT, _tensors(file, _TEXT)) if with_text else {}
    return tensors, {_ABOUT: about_clip(file).model_dump_json()}


def without_text_tower(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_TEXT}/")}


def _without_weights(file: Path) -> Any:
    require_open_clip()
    import open_clip

    with torch.device("meta"):
        return open_clip.CLIP(**about_clip(file).config)


def _tensors(file: Path, tower: str) -> Tensors:
    with safetensors.safe_open(file, "pt") as opened:
        names = [name for name in opened.keys() if name.startswith(f"{tower}/")]  # noqa: SIM118
        # Copies, because a tensor that maps the file would change with it.
        return {name.removeprefix(f"{tower}/"): opened.get_tensor(name).clone() for name in names}
