"""A finished run's selected model, made whole again."""

from pathlib import Path

from feddg_bench.config.settings import CLIP
from feddg_bench.config.values import content_name, is_content_name
from feddg_bench.data.cache import cache_folder
from feddg_bench.errors import InputError
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.models.backbones import fetch_weights
from feddg_bench.models.build import build_network
from feddg_bench.models.freezing import unchanging
from feddg_bench.store.checkpoint import read_model
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder


def whole_model(folder: RunFolder, record: Record, cache: Path | None = None) -> Tensors:
    """Read the selected model, and add the frozen tensors from the weights that the run began with."""
    stored = read_model(folder.model_file(record.selected.model_sha256), record.selected.model_sha256)
    if not record.frozen:
        return stored
    frozen = unchanging(build_network(record.spec, starting_weights(folder, record, cache)))
    frozen = {name: tensor for name, tensor in frozen.items() if name not in record.frozen.without}
    if digest(frozen) != record.frozen.sha256:
        raise InputError(
            f"This run stores only what it trained, and the frozen weights of {record.spec.settings.backbone}"
            " here differ from those that it began with. Use the cache and the library versions that it had."
        )
    return frozen | stored


def clip_file(folder: RunFolder, record: Record, cache: Path | None) -> Path | None:
    """The file with a run's CLIP model, if it has one. Its description and text tower are in no state."""
    return starting_weights(folder, record, cache) if record.spec.settings.has_clip else None


def starting_weights(folder: RunFolder, record: Record, cache: Path | None) -> Path | None:
    """Find the file of the weights that a run began with, or make it again."""
    claim, settings = folder.claim(), record.spec.settings
    planned = claim and claim.study.cache
    cache = cache_folder(cache or (planned if planned and planned.is_dir() else None))
    try:
        if is_content_name(name := settings.backbone):
            own = _own("folder", name, claim.files.get(name) if claim else None)
            settings = settings.model_copy(update={"backbone": f"{CLIP}{own}"})
        if name := str(settings.weights or ""):
            own = _own("file", name, claim.files.get(name) if claim else None)
            settings = settings.model_copy(update={"weights": own})
        return fetch_weights(settings, cache)
    except InputError as error:
        raise InputError(
            f"This run stores only what it trained, and needs its backbone's weights. {error}"
        ) from error


def _own(what: str, name: str, place: Path | None) -> Path:
    """Return where the user's weights were, if they still are there."""
    if not (place and place.exists() and content_name(place) == name):
        raise InputError(f"Put the {what} with {name} back" + (f" at '{place}'." if place else "."))
    return place
