"""A finished run's selected model, made whole again."""

from pathlib import Path

from feddg_bench.config.settings import CLIP, Settings
from feddg_bench.config.values import content_name, is_content_name
from feddg_bench.data.cache import cache_folder
from feddg_bench.errors import InputError
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.models.backbones import fetch_weights
from feddg_bench.models.build import build_network
from feddg_bench.models.clip import about_clip
from feddg_bench.models.freezing import unchanging
from feddg_bench.store.checkpoint import read_model
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder


def whole_model(folder: RunFolder, record: Record, cache: Path | None = None) -> Tensors:
    """Read the selected model, and add the frozen tensors from the weights that the run began with."""
    stored = read_model(folder.model_file(record.selected.model_sha256), record.selected.model_sha256)
    if not record.frozen:
        return stored
    frozen = unchanging(build_network(record.spec, _starting_weights(folder, record, cache)))
    frozen = {name: tensor for name, tensor in frozen.items() if name not in record.frozen.without}
    if digest(frozen) != record.frozen.sha256:
        raise InputError(
            f"This run stores only what it trained, and the frozen weights of {record.spec.settings.backbone}"
            " here differ from those that it began with. Use the cache and the library versions that it had."
        )
    return frozen | stored


def clip_file(folder: RunFolder, record: Record, cache: Path | None) -> Path | None:
    """The file with a run's CLIP model, if it has one. Its description and text tower are in no state."""
    return _starting_weights(folder, record, cache) if record.spec.settings.has_clip else None


def _starting_weights(folder: RunFolder, record: Record, cache: Path | None) -> Path | None:
    """Find the file of the weights that a run began with, or make it again."""
    plan, settings = folder.plan(), record.spec.settings
    planned = plan and plan.request.cache
    cache = cache_folder(cache or (planned if planned and planned.is_dir() else None))
    try:
        if is_content_name(settings.backbone):
            return _from_clip_folder(settings, plan.files.get(settings.backbone) if plan else None, cache)
        if settings.weights:
            file = plan.file_for("weights", str(settings.weights)) if plan else None
            if not (file and file.is_file() and content_name(file) == str(settings.weights)):
                raise _lost(f"file with {settings.weights}", file)
            settings = settings.model_copy(update={"weights": file})
        return fetch_weights(settings, cache)
    except InputError as error:
        raise InputError(
            f"This run stores only what it trained, and needs its backbone's weights. {error}"
        ) from error


def _from_clip_folder(settings: Settings, folder: Path | None, cache: Path) -> Path | None:
    if folder and folder.is_dir():
        weights = fetch_weights(settings.model_copy(update={"backbone": f"{CLIP}{folder}"}), cache)
        if about_clip(weights).content_name == settings.backbone:
            return weights
    raise _lost(f"folder with {settings.backbone}", folder)


def _lost(what: str, place: Path | None) -> InputError:
    return InputError(f"Put the {what} back" + (f" at '{place}'." if place else "."))
