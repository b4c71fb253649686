"""Earlier releases' checkpoint entries, in today's shape.

Entries are told apart by their names and not by the checkpoint's format. A client's entry is rewritten only
when that client trains, so a resumed checkpoint can hold both shapes.
"""

from collections.abc import Callable
from typing import Any

_BY_POSITION = "optimizers/main by position/"


def read_entry(entry: str, read_stored: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """Read an entry's tensors, and move a client's optimiser state to where it is kept today.

    Release 1 kept it under `optimizer/`, or for an auxiliary network in an entry of its own. It numbered the
    parameters, and only the method's hooks know their order, so the numbers can't be turned into names here.
    """
    tensors = read_stored(entry)
    if entry == "server" and "models averaged" in tensors:  # FedASAM*, whose memory is now that of a stack.
        count = tensors.pop("models averaged")
        return {f"swa/{name}": tensor for name, tensor in (tensors | {"model count": count}).items()}
    if not entry.startswith("client-"):
        return tensors
    if not tensors:
        optimizer = read_stored(entry.replace("client-", "optimizer-"))
        return {_BY_POSITION + name: tensor for name, tensor in optimizer.items()}
    return {_renamed(name): tensor for name, tensor in tensors.items()}


def _renamed(name: str) -> str:
    section, _, rest = name.partition("/")
    return _BY_POSITION + rest if section == "optimizer" else name
