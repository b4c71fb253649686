"""Watching a real run through the hooks of its method."""

import re
from importlib.metadata import entry_points

import pytest

from feddg_methods.algorithms import mixstyle


class Caught(BaseException):
    """Ends a run. The engine would turn an Exception into a failed training."""


def method_class(recipe):
    return entry_points(group="feddg_bench.parts")[re.match(r"[\w-]+", recipe)[0]].load()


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
