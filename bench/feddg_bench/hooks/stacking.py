"""Which methods can be stacked. It is read from their classes, before anything is built.

A method *wraps* a hook if it calls `super()` in it, and the next method of the stack then answers that call.
Otherwise it *owns* the hook, and has to be the innermost.
"""

import inspect
from collections.abc import Iterator, Mapping
from itertools import combinations
from types import CodeType

from feddg_bench.hooks.parts import Method, overrides

HOOKS = [name for name, value in vars(Method).items() if inspect.isfunction(value) and name[0] != "_"]
NESTED = (
    "client_train", "batches", "augment", "gradients", "loss", "loss_of_features", "client_eval", "aggregate",
)  # fmt: skip
"""In these hooks the methods wrap each other. Each answers the others by itself."""
_ONE_TO_A_STACK = ("auxiliary", "export")
_CALLED_BY = {
    **dict.fromkeys(("batches", "augment", "gradients"), "client_train"),
    "loss": "gradients",
    "loss_of_features": "loss",
}


def hooks_of(method: type[Method]) -> list[str]:
    return [hook for hook in HOOKS if overrides(method, hook)]


def owns(method: type[Method], hook: str) -> bool:
    """Tell whether a method needs a hook for itself."""
    if hook not in NESTED:
        return hook in _ONE_TO_A_STACK and overrides(method, hook)
    definitions = (vars(each)[hook] for each in _own_classes(method) if hook in vars(each))
    return not all({"super", hook} <= _names_in(definition) for definition in definitions)


def conflict(methods: Mapping[str, type[Method]]) -> str:
    """Say why these methods, by their names, can't be stacked. Empty if they can."""
    return next(_conflicts(methods), "")


def _conflicts(methods: Mapping[str, type[Method]]) -> Iterator[str]:
    for name, method in methods.items():
        if method.centralized or not method.trains:
            others = ", ".join(each for each in methods if each != name)
            yield f"{name} is a reference row, so it takes no {others}."
    for (a, first), (b, second) in combinations(methods.items(), 2):
        for hook in (hook for hook in (*NESTED, *_ONE_TO_A_STACK) if overrides(first, hook)):
            if getattr(first, hook) is getattr(second, hook):
                yield f"{a} and {b} both have the same hook `{hook}`, which would then apply twice."
            if owns(first, hook) and owns(second, hook):
                yield f"{a} and {b} each need the hook `{hook}` for themselves.{_advice(hook)}"
        for key in first.default_settings.keys() & second.default_settings.keys():
            if first.default_settings[key] != second.default_settings[key]:
                yield f"{a} and {b} have different default_settings for {key}."
    for name, method in methods.items():
        for hook in hooks_of(method):
            if (blocked := _blocked(hook, methods)) and blocked[0] != name:
                owner, owned = blocked
                yield (
                    f"{owner} needs the hook `{owned}` for itself, and so never runs {name}'s"
                    f" `{hook}`.{_advice(owned)}"
                )


def _blocked(hook: str, methods: Mapping[str, type[Method]]) -> tuple[str, str] | None:
    """Find a method that owns one of a hook's callers and never passes the call on, with that caller."""
    hook = "loss" if hook == "penalty_on_features" else hook  # A stack adds the penalties to any loss.
    ways_in = {hook}
    while hook := _CALLED_BY.get(hook, ""):
        if owner := next((name for name, method in methods.items() if owns(method, hook)), None):
            if not ways_in & _names_used_by(methods[owner]):
                return owner, hook
            ways_in = set()
        ways_in.add(hook)
    return None


def _advice(hook: str) -> str:
    return (
        " A term that adds to the loss stacks from the hook `penalty_on_features`." if hook == "loss" else ""
    )


def _own_classes(method: type[Method]) -> tuple[type, ...]:
    return method.__mro__[: method.__mro__.index(Method)]


def _names_used_by(method: type[Method]) -> set[str]:
    return {
        name for each in _own_classes(method) for value in vars(each).values() for name in _names_in(value)
    }


def _names_in(function: object) -> set[str]:
    """The attributes and globals that a function's code names."""
    code = function if isinstance(function, CodeType) else getattr(_unwrapped(function), "__code__", None)
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


def _unwrapped(value: object) -> object:
    return inspect.unwrap(value) if inspect.isfunction(value) else value
