"""Which of a network's tensors can't change. They are never copied, sent or stored."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from feddg_bench.errors import InputError, unknown
from feddg_bench.hooks.tensors import Tensors

_KNOWN_MODULES = ("torch.nn.", "timm.", "open_clip.", "feddg_bench.")


def freeze(backbone: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Freeze the layers and parameters that these names or patterns match, and return the layers' names."""
    layers = [name for name, _ in backbone.named_modules() if name]
    weights, frozen = dict(backbone.named_parameters()), []
    for pattern in patterns:
        found = [name for name in [*layers, *weights] if fnmatchcase(name, pattern)]
        if not found:
            near_the_top = [name for name in layers if name.count(".") < 2]
            near_the_top += [name for name in weights if "." not in name]
            typo = unknown("layer to freeze:", pattern, near_the_top)
            raise InputError(f"{typo} --set freeze=none trains every layer.")
        for name in found:
            if name in weights:
                weights[name].requires_grad_(False)
            else:
                backbone.get_submodule(name).requires_grad_(False)
                frozen.append(name)
    return frozen


def unchanging(model: nn.Module) -> Tensors:
    """Return the weights that don't train, and the buffers of layers that stay in eval mode in training."""
    modes = {layer: layer.training for layer in model.modules()}
    model.train()
    found = {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not tensor.requires_grad
        and (isinstance(tensor, nn.Parameter) or not model.get_submodule(name.rpartition(".")[0]).training)
    }
    for layer, training in modes.items():
        layer.training = training
    return found


def has_hooks(layer: nn.Module) -> bool:
    """Whether a forward hook, such as a tap, is registered on this layer itself."""
    # PyTorch has no public way to ask.
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def is_pure(layer: nn.Module, trusted: Collection[type] = ()) -> bool:
    """Whether a layer's output follows from its input and its frozen tensors alone, so that it may be cached.

    That can be known only of PyTorch's, timm's, open_clip's, our own and `trusted` modules, as built.
    """
    return not any(weight.requires_grad for weight in layer.parameters()) and all(
        (type(part) in trusted or type(part).__module__.startswith(_KNOWN_MODULES))
        and not (part.training or has_hooks(part) or any(name.startswith("forward") for name in vars(part)))
        for part in layer.modules()
    )
