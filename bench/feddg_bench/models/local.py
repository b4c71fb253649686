"""The tensors that a method keeps on its clients."""

import copy
from fnmatch import fnmatchcase

import torch
from torch import nn

from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.parts import Method
from feddg_bench.system import streams

_SCORING_RULES = ("initial", "own")


def local_names(model: nn.Module, method: Method) -> list[str]:
    """The entries of the model's state that `method.local` names. A wrong declaration is refused."""
    owner = type(method).__name__
    if isinstance(method.local, str | type):
        raise InputError(f"{owner}.local must be a tuple. One entry needs a comma after it: (entry,).")
    if method.local_scoring not in _SCORING_RULES:
        raise unknown(f"value of {owner}.local_scoring:", str(method.local_scoring), _SCORING_RULES)
    modules, state, names = dict(model.named_modules(remove_duplicate=False)), model.state_dict(), []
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
    if names and state.keys() <= set(names):
        raise InputError(f"{owner}.local names the whole model, which leaves nothing to merge.")
    return list(dict.fromkeys(names))


def scoring_caveat(model: nn.Module, method: Method, image_size: int) -> str:
    """Say so if the global model would predict with local tensors that were never trained."""
    names = local_names(model, method)
    if not names or method.local_scoring != "initial" or not _affect_predictions(model, names, image_size):
        return ""
    return (
        f"{method.title}'s local tensors, such as {names[0]}, affect its predictions, and the global model"
        ' is scored with their starting values. Set local_scoring = "own" in its class to use the trained'
        " ones."
    )


@torch.no_grad()
def _affect_predictions(model: nn.Module, names: list[str], image_size: int) -> bool:
    def predict() -> torch.Tensor:
        with streams.seeded("local tensors"):
            return spare(torch.rand(2, 3, image_size, image_size))

    spare = copy.deepcopy(model).eval()
    before, state = predict(), spare.state_dict()
    for tensor in (state[name] for name in names):
        # NaN also gets through a gate that starts at 0, and that training would open.
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
    return not torch.equal(before, predict())
