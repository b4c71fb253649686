"""The tensors that a method keeps on its clients."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import Method
from feddg_bench.hooks.stack import Stack
from feddg_bench.hooks.views import Batch
from feddg_bench.system import streams


def local_names(model: nn.Module, method: Method) -> list[str]:
    """The entries of the model's state that `method.local` names. A wrong declaration is refused."""
    owner = method.name if isinstance(method, Stack) else type(method).__name__
    if isinstance(method.local, str | type):
        raise InputError(f"{owner}.local must be a tuple. One entry needs a comma after it: (entry,).")
    modules, state = dict(model.named_modules(remove_duplicate=False)), model.state_dict()
    names = []
    for entry in method.local:
        if isinstance(entry, str):
            found = [n for n in state if fnmatchcase(n, entry) or fnmatchcase(n, f"{entry}.*")]
        elif isinstance(entry, type):
            layers = tuple(f"{name}." for name, module in modules.items() if isinstance(module, entry))
            found = [name for name in state if name.startswith(layers)]
        else:
            raise InputError(f"{owner}.local holds {entry!r}. It takes names, patterns and types of module.")
        if not found:
            tops = [name for name in modules if name and name.count(".") < 2]
            hint = unknown("layer", entry, tops) if isinstance(entry, str) else ""
            shown = getattr(entry, "__name__", entry)
            raise InputError(
                f"{owner}.local names '{shown}', which is not in the model or has no tensors. {hint}".rstrip()
            )
        names += found
    if isinstance(method, Stack):
        method.require_separate_locals(lambda member: local_names(model, member))
    if names and state.keys() <= set(names):
        raise InputError(f"{owner}.local names the whole model, which leaves nothing to merge.")
    return list(dict.fromkeys(names))


@torch.no_grad()
def scoring_reads_local(model: Network, method: Method, image_size: int) -> bool:
    """Tell whether predicting or validating reads a local tensor. FedSR's priors, for one, only train."""
    if not (names := local_names(model, method)):
        return False
    state = model.state_dict()
    with streams.seeded("local tensors"):
        batch = Batch(torch.rand(2, 3, image_size, image_size), torch.arange(2), torch.arange(2))
        model.eval()
        with _Watcher(state[name] for name in names) as watcher:
            model(batch.images)
            method.client_eval(model, [batch])
    return watcher.saw_one


class _Watcher(TorchFunctionMode):
    """Notices when an operation is given one of these tensors, or a view of one."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.saw_one = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = (leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor))
        self.saw_one |= any(each.untyped_storage().data_ptr() in self._storages for each in tensors)
        return func(*args, **(kwargs or {}))
