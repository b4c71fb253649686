"""Reading users' weight files, without running code from them."""

import contextlib
import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from feddg_bench.errors import InputError, first_few
from feddg_bench.hooks.tensors import Tensors

log = logging.getLogger(__name__)

_MAX_DEPTH = 32
_USUAL_KEYS = ("state_dict", "model")
# PyTorch can't list the classes in a file of its format before 1.6, so these are always expected.
_USUAL_CLASSES = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
_TRAILING_COPY = re.compile(r"(?<![a-z])(ema|momentum|swa|k|key|target)(?![a-z])", re.IGNORECASE)
_HOW_TO_SAVE = "Save the backbone alone, with torch.save(backbone.state_dict(), FILE)."


def read_weights(path: Path) -> Tensors:
    """Read a user's safetensors or PyTorch state dict, without running code from it."""
    return _usual_state(_load(path), path)


def _usual_state(content: object, path: Path) -> Tensors:
    if isinstance(content, dict):
        content = next((content[key] for key in _USUAL_KEYS if isinstance(content.get(key), dict)), content)
    return {name.removeprefix("module."): tensor for name, tensor in _all_tensors(content, path).items()}


def load_backbone(backbone: nn.Module, title: str, path: Path, convert: Callable[[Tensors], Tensors]) -> None:
    """Load a backbone from a checkpoint, wherever in it the tensors with its names are.

    `convert` is its library's way to adapt a state that doesn't fit as it is.
    """
    content = _load(path)
    tensors, own = _all_tensors(content, path), backbone.state_dict()
    # Files from before PyTorch 0.4.1 have no BatchNorm counters.
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    endings = tuple(needed)
    # For each prefix, how many of the needed tensors stand under it.
    matches = Counter(
        name.removesuffix(end)
        for name in tensors
        if name.endswith(endings)
        for end in needed
        if name.endswith(end)
    )
    found = {prefix: _under(prefix, tensors) for prefix, count in matches.items() if count == len(needed)}

    def fitted(state: Tensors) -> Tensors | None:
        if _misfits(_headless(state, backbone), needed, backbone):
            state = convert(state)
        state = _headless(state, backbone)
        return None if _misfits(state, needed, backbone) else state

    candidates = found or {"": _usual_state(content, path)}  # Its library may know the file's own names.
    fitting = {prefix: state for prefix, given in candidates.items() if (state := fitted(given))}
    if not fitting:
        prefix = matches.most_common(1)[0][0] if matches else ""
        misfits = _misfits(_headless(_under(prefix, tensors), backbone), needed, backbone)
        raise InputError(
            f"'{path}' doesn't hold weights of {title}. It holds {_outline(tensors)}."
            f" {f'Under {prefix!r}, these' if prefix else 'These'} don't fit: {first_few(misfits, 4, '; ')}."
        )

    prefix = _choose_copy(fitting, needed, path)
    state = fitting[prefix]
    if unused := [name for name in state if name not in own]:
        log.warning(
            f"These tensors of '{path}' are no part of {title}, and are not used: {first_few(unused)}."
        )
    backbone.load_state_dict({name: state.get(name, tensor) for name, tensor in own.items()})


class _Inert:
    """Stands in for a class or function that a file names, so the real one is never imported or run."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainMapping:
    """Stands in for a subclass of dict, whose items may be tensors."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> type:
    """Make a harmless class for one that a file names. PyTorch needs a separate class for each name."""
    is_mapping = re.search("(?i)dict$|CfgNode$|Munch$", name)
    return type("StandIn", (_PlainMapping if is_mapping else _Inert,), {})


def _load(path: Path) -> object:
    """Return a file's tensors and plain containers. Any other object in it becomes an inert one."""
    classes = list(_USUAL_CLASSES)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with contextlib.suppress(ValueError):
            classes += torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in classes]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        if error.filename:
            raise InputError(f"Can't read '{path}': {error.strerror}.") from error
        raise _unreadable(path, classes) from error
    except Exception as error:
        raise _unreadable(path, classes) from error


def _unreadable(path: Path, classes: Sequence[str]) -> InputError:
    if named := sorted(classes[len(_USUAL_CLASSES) :]):
        return InputError(
            f"'{path}' is not a state dict that can be read safely: it needs the code of {first_few(named)}."
            f" {_HOW_TO_SAVE}"
        )
    with path.open("rb") as file:
        start = file.read(40)
    return InputError(
        f"'{path}' is cut short, or is not a state dict in safetensors or in torch.save's default format."
        f" It has {path.stat().st_size:,} bytes, and starts with {start!r}."
    )


def _all_tensors(content: object, path: Path) -> Tensors:
    """Return every tensor in nested containers, under its keys joined by dots."""
    visited = set()

    def walk(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield ".".join(keys), value.detach()
        elif isinstance(value, dict | list | tuple) and value and id(value) not in visited:
            if len(keys) >= _MAX_DEPTH:
                raise InputError(
                    f"'{path}' nests its values more than {_MAX_DEPTH} deep, which is the limit."
                )
            visited.add(id(value))
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(member, (*keys, str(key)))

    if tensors := dict(walk(content, ())):
        return tensors
    held = "one object, such as a whole model"
    if isinstance(content, dict):
        held = f"the keys {first_few(list(content))}"
    raise InputError(f"'{path}' holds {held}, but no tensors that can be read safely. {_HOW_TO_SAVE}")


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _headless(state: Tensors, backbone: nn.Module) -> Tensors:
    """Leave out the backbone's old classifier."""
    classifier = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    return {name: tensor for name, tensor in state.items() if not name.startswith(heads)}


def _misfits(state: Tensors, needed: Sequence[str], backbone: nn.Module) -> list[str]:
    """Describe each tensor that is absent, has another shape, or shows that the network is another one."""

    def kind(name: str) -> str:
        return name.partition(".")[0].rstrip("0123456789")

    own = backbone.state_dict()
    # ResNet-34 has every tensor of ResNet-18 in the same shape, so further ones inside the layers matter.
    layers = {kind(name) for name, _ in backbone.named_children()}
    return [
        *(f"{name} is absent" for name in needed if name not in state),
        *(
            f"{name} is {list(state[name].shape)}, not {list(own[name].shape)}"
            for name in own
            if name in state and state[name].shape != own[name].shape
        ),
        *(f"{name} has no place" for name in state if name not in own and kind(name) in layers),
    ]


def _choose_copy(copies: dict[str, Tensors], needed: Sequence[str], path: Path) -> str:
    """Return the prefix of the trained copy of the backbone. A moving average or a key encoder trails it."""
    first, *others = copies
    if all(torch.equal(copies[first][name], copies[other][name]) for other in others for name in needed):
        return first
    usual = [f"{key}.{wrapper}" for key in _USUAL_KEYS for wrapper in ("", "module.")]
    chosen = [prefix for prefix in usual if prefix in copies][:1]
    if not chosen:
        chosen = [prefix for prefix in copies if not _TRAILING_COPY.search(prefix)]
    listed = first_few([repr(prefix) for prefix in copies])
    if len(chosen) != 1:
        raise InputError(f"'{path}' holds several copies of the backbone, under {listed}. {_HOW_TO_SAVE}")
    log.warning(
        f"'{path}' holds several copies of the backbone, under {listed}. The one under {chosen[0]!r} is used."
    )
    return chosen[0]


def _outline(tensors: Tensors) -> str:
    """Describe a file's tensors by a few of them, from its start to its end."""
    names = list(tensors)
    shown = dict.fromkeys(names[place * (len(names) - 1) // 3] for place in range(4))
    return f"{len(names)} tensor(s), such as " + ", ".join(f"{n} {list(tensors[n].shape)}" for n in shown)
