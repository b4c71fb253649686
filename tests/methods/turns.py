"""Watching a real run through the hooks of its method."""

import pytest

from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.hooks.stack import Stack
from feddg_methods.algorithms import mixstyle


class Caught(BaseException):
    """Ends a run. The engine would turn an Exception into a failed training."""


def method_class(recipe):
    """The class of the method that the engine is given."""
    registry = Registry()
    methods = [part for part in map(registry.find, registry.parse(recipe)) if kind_of(part) == "method"]
    return Stack if len(methods) > 1 else methods[0]


def wrap(patch, cls, hook, wrapper):
    """Have `wrapper(hook, *arguments)` called in place of the hook."""
    original = getattr(cls, hook)
    patch.setattr(cls, hook, lambda self, *arguments: wrapper(original.__get__(self), *arguments))


def first_turn(recipe, start_run, index=0):
    """Return the method, the untrained model and the client, as that client is about to train."""

    def catch(client_train, model, client):
        if client.index == index:
            raise Caught(client_train.__self__, model, client)
        return {}

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Caught) as caught:
        wrap(patch, method_class(recipe), "client_train", catch)
        start_run()
    return caught.value.args


def mixed_styles(maps, partners, own_share):
    """What MixStyle's tap gives with these draws."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixstyle, "draw_pairs", lambda *_: (partners, own_share))
        return mixstyle.MixStyle(probability=1).mix(maps)
