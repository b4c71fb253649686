"""A second device that needs no GPU, and refuses what CUDA would refuse.

Its tensors lie in the CPU's memory, with a mark on their storage, and say that they are on `DEVICE`. So every
kernel exists, and a run gives real numbers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cpu", 1)
_MARK = "on_strict_device"
_PROPERTIES: dict[Any, object] = {Tensor.device: DEVICE, Tensor.is_cpu: False}

_MAY_MIX = {
    *("copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as", "is_same_size", "new_tensor"),
    *("__set__", "_has_compatible_shallow_copy_type"),
}
"""These take a device's tensor with the host's, and any result lies with the first."""
_TAKE_NO_HOST_SCALAR = {"stack", "equal"}
_ASSIGNING = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")}


class WrongDevice(RuntimeError):
    """An operation would fail on a GPU."""


@contextmanager
def strict_device() -> Iterator[torch.device]:
    """Within this block, tensors can be put on the device that it yields."""
    with _Strict(), patch("torch.Generator", _Generator):
        yield DEVICE


def is_supported() -> bool:
    """Tell whether this version of torch lets the device tell a right use from a wrong one."""
    try:
        with strict_device() as device:
            layer = torch.nn.Linear(2, 2).to(device)
            layer(torch.ones(2, device=device)).sum().backward()
            if layer.weight.grad is None or layer.weight.grad.device != device:
                return False
            try:
                layer(torch.ones(2))
            except WrongDevice:
                return True
    except Exception:
        pass
    return False


class _Generator(torch.Generator):
    def __init__(self, device: Any = "cpu") -> None:
        self.is_on_device = torch.device(device) == DEVICE


def _storage(tensor: Tensor) -> Any:
    try:
        return torch.func.debug_unwrap(tensor).untyped_storage()
    except NotImplementedError:  # A sparse tensor.
        return None


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(_storage(value), _MARK)


def _is_on_host(value: object) -> bool:
    return isinstance(value, Tensor) and _storage(value) is not None and not _is_on_device(value)


class _Strict(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        if name == "__get__" and _is_on_device(args[0]) and function.__self__ in _PROPERTIES:
            return _PROPERTIES[function.__self__]
        asked = _asked_device(name, args, kwargs)
        if asked is not None:
            on_device = asked == DEVICE
        elif name in (*_MAY_MIX, "tensor", "as_tensor"):
            on_device = bool(args) and _is_on_device(args[0])
        elif on_device := any(map(_is_on_device, leaves)):
            _require_one_device(name, args, leaves)
        if (
            on_device
            and (generator := kwargs.get("generator"))
            and not getattr(generator, "is_on_device", False)
        ):
            raise WrongDevice(f"{name} draws on the GPU from a generator of the CPU.")
        if not on_device and asked is None:
            return function(*args, **kwargs)
        elsewhere = [_storage(leaf) for leaf in leaves if (_is_on_host if on_device else _is_on_device)(leaf)]

        def placed(result: Tensor) -> Tensor:
            if any(_storage(result) is storage for storage in elsewhere):
                if asked is None:
                    return result
                result = result.clone()  # A move makes a copy.
            if on_device and (storage := _storage(result)) is not None:
                setattr(storage, _MARK, True)
            return result

        return tree_map_only(Tensor, placed, function(*args, **kwargs))


def _asked_device(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
    """The device that a call names for its result, if it names one."""
    if name == "cpu":
        return torch.device("cpu")
    named = kwargs.get("device")
    if name in ("to", "type_as") and len(args) > 1 and not isinstance(args[1], torch.dtype):
        named = args[1]
    if isinstance(named, Tensor):
        return DEVICE if _is_on_device(named) else named.device
    return None if named is None else torch.device(named)


def _require_one_device(name: str, args: Sequence[Any], leaves: Sequence[Any]) -> None:
    """Refuse a call that has a tensor on the device, and one on the host that CUDA would not take."""
    if name in ("numpy", "__array__"):
        raise WrongDevice("A tensor on the GPU becomes an array only after .cpu().")
    on_host = list(filter(_is_on_host, leaves))
    if name in ("__getitem__", "__setitem__"):
        # Indices may come from the host, and a value that fills a slice is copied.
        indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor) and index.ndim]
        if _is_on_host(args[0]):
            wrong = [args[0]] if any(map(_is_on_device, tree_leaves(args[1:]))) and indices else []
        else:
            wrong = [value for value in args[2:] if indices and _is_on_host(value) and value.ndim]
    elif (name in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))) and _is_on_host(args[0]):
        wrong = [args[0]]
    else:
        wrong = [tensor for tensor in on_host if tensor.ndim or name in _TAKE_NO_HOST_SCALAR]
    if wrong:
        raise WrongDevice(
            f"{name.strip('_')} would mix tensors on the GPU with one of shape {list(wrong[0].shape)} on"
            " the CPU. Make that one with device=, or move it with .to()."
        )
