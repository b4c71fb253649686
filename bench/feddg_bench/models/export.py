"""A selected model in one safetensors file, and loading it for prediction."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from feddg_bench.config.plugins import backbone_code, code_digest
from feddg_bench.config.registry import Registry
from feddg_bench.config.request import AnyPath, paths
from feddg_bench.data.images import UnreadableImage, decode
from feddg_bench.errors import InputError, first_few, missing
from feddg_bench.hooks.network import Network, configure
from feddg_bench.hooks.stack import stacked
from feddg_bench.hooks.tensors import Tensors, digest, to_bytes
from feddg_bench.models.backbones import normalization
from feddg_bench.models.build import build_models
from feddg_bench.models.clip import for_export, without_text_tower
from feddg_bench.models.replica import to_device
from feddg_bench.models.runner import Runner
from feddg_bench.models.stored import clip_file, whole_model
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.migrations.documents import upgrade
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder
from feddg_bench.system.files import write_atomically

log = logging.getLogger(__name__)

_FORMAT = 3
_SQUASHED = "bilinear with antialiasing, to a square, without cropping"
_CROPPED = "bicubic with antialiasing, of the short side, and then a centre crop"


def export_model(folder: RunFolder, record: Record, out: Path, cache: Path | None = None) -> None:
    """Write a record's selected model, whole."""
    if out.exists() and out.stat().st_size and not _is_an_export(out):
        raise InputError(f"'{out}' is not from `bench export`, so it is left as it is. Choose another --out.")
    if record.frozen:
        _require_backbone(record.spec)
    spec, state = record.spec, whole_model(folder, record, cache)
    settings, clip = spec.settings, clip_file(folder, record, cache)
    text_tower, description = for_export(clip, settings.head == "text") if clip else ({}, {})
    state |= text_tower
    preprocessing = {
        "colour": "RGB in [0, 1]",
        "resize": _CROPPED if clip else _SQUASHED,
        "size": settings.image_size,
        **normalization(settings, clip),
    }
    metadata = {
        "feddg_bench_format": str(_FORMAT),
        "classes": json.dumps(spec.data.classes),
        "preprocessing": json.dumps(preprocessing),
        "precision": record.environments[-1].precision,
        "target_accuracy": repr(record.selected.accuracy),
        "model_sha256": digest(state),
        "run": spec.model_dump_json(),
    }
    write_atomically(out, to_bytes(state, metadata | description))


def _is_an_export(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "feddg_bench_format" in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


class Classifier(nn.Module):
    """Call it on B × 3 × image_size × image_size RGB in [0, 1] for logits, or give `predict` files."""

    def __init__(self, network: Network, classes: list[str], image_size: int, cropped: bool = False) -> None:
        super().__init__()
        self._cropped = cropped
        self.network, self.classes, self.image_size = network, classes, image_size

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, in the order of `classes`."""
        return self.network(images)

    @torch.no_grad()
    def predict(self, images: AnyPath | Iterable[AnyPath]) -> list[str]:
        """Name the class of each image file."""
        files, device, found = paths(images), self.network.normalize.mean.device, []
        for start in range(0, len(files), 64):
            pixels = torch.from_numpy(np.stack([self._read(file) for file in files[start : start + 64]]))
            found += self(pixels.to(device).permute(0, 3, 1, 2).float() / 255).argmax(1).tolist()
        return [self.classes[index] for index in found]

    def _read(self, file: Path) -> np.ndarray:
        try:
            return decode(file.read_bytes(), self.image_size, self._cropped)[0]
        except (OSError, UnreadableImage) as error:
            raise InputError(f"Can't read the image '{file}': {error}.") from error


def load_model(path: AnyPath, *, plugins: AnyPath | Iterable[AnyPath] = ()) -> Classifier:
    """Load what `bench export` wrote, in eval mode and at the precision that it was scored in."""
    state, metadata = _read_export(Path(path))
    spec = RunSpec.model_validate(
        upgrade("RunSpec", int(metadata["feddg_bench_format"]), json.loads(metadata["run"]))
    )
    settings, clip = spec.settings, Path(path).absolute() if spec.settings.has_clip else None
    network = restore(spec, without_text_tower(state), Registry(paths(plugins)), clip)
    classifier = Classifier(network, spec.data.classes, settings.image_size, settings.has_clip)
    configure(classifier.network, Runner(metadata["precision"]), spec.settings.freeze_bn)
    return classifier.eval()


def restore(spec: RunSpec, state: Tensors, registry: Registry, clip: Path | None = None) -> Network:
    """Build a run's network on the CPU, and load a stored state into it. CLIP needs its own file too."""
    for member in spec.method.methods:
        if member.name not in registry.parts:
            raise _needs_plugin(member.name)
        _compare_code(member.name, member.code, code_digest(registry.parts[member.name]))
    _require_backbone(spec)
    method = stacked({each.name: registry.restore(each.name, each.settings) for each in spec.method.methods})
    models = build_models(method, spec, weights=clip, with_auxiliary=False)
    model = models.classifier
    try:
        absent, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"The stored model doesn't fit {spec.method.name} as it is now: {error}") from error
    if misfits := extra + sorted(set(absent) - set(models.local)):
        raise InputError(
            f"The stored model doesn't fit {spec.method.name} as it is now: {first_few(misfits)}."
        )
    to_device(model, torch.device("cpu"))
    return model.eval()


def _require_backbone(spec: RunSpec) -> None:
    if spec.backbone_code:
        name = spec.settings.backbone
        _compare_code(name.partition(":")[0], spec.backbone_code, backbone_code(name))


def _compare_code(name: str, trained_with: str | None, now: str | None) -> None:
    if trained_with and not now:
        raise _needs_plugin(name)
    if trained_with != now:
        log.warning(f"The code of {name} has changed since this model was trained.")


def _needs_plugin(name: str) -> InputError:
    return InputError(f"This model was trained with the plugin '{name}'. Name that plugin's file too.")


def _read_export(path: Path) -> tuple[Tensors, dict[str, str]]:
    if not path.is_file():
        raise missing("model file", path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            state, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"'{path}' is cut short, or is not a safetensors file.") from error
    if "feddg_bench_format" not in metadata:
        raise InputError(f"'{path}' was not written by `bench export`.")
    if int(metadata["feddg_bench_format"]) > _FORMAT:
        raise InputError(f"'{path}' comes from a newer feddg-bench. Upgrade to read it.")
    if digest(state) != metadata["model_sha256"]:
        raise InputError(f"'{path}' is damaged: its tensors don't match their checksum.")
    return state, metadata
