"""Trying a user's method in a stack, for `bench check`."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.registry import Registry, is_built_in
from feddg_bench.errors import InputError, RunError
from feddg_bench.hooks.parts import Method
from feddg_bench.hooks.stacking import conflict, hooks_of
from feddg_bench.testing.conformance import Verdict
from feddg_bench.testing.tiny import Sandbox, tiny_settings, train_afresh


def stack_partners(name: str, registry: Registry) -> dict[str, str]:
    """For each built-in federated method, why this one can't stack with it. Empty where it can."""
    own = registry.find(name)
    if not issubclass(own, Method) or own.centralized or not own.trains:
        return {}
    return {
        other: conflict({name: own, other: part})
        for other, part in sorted(registry.parts.items())
        if issubclass(part, Method) and is_built_in(part) and other not in (name, DEFAULT_METHOD)
        if part.trains and not part.centralized
    }


def stack_verdicts(
    name: str, plugins: list[Path], settings: Mapping[str, Any], device: str
) -> Iterator[Verdict]:
    """Stack a method with the simplest built-in one that wraps its gradient, or else that fits at all."""
    registry = Registry(plugins)
    parts: dict[str, Any] = registry.parts
    fitting = [other for other, problem in stack_partners(name, registry).items() if not problem]
    hooks = {other: hooks_of(parts[other]) for other in fitting if not parts[other].needs_text}
    if not hooks:
        return
    other = min(hooks, key=lambda each: ("gradients" not in hooks[each], len(hooks[each])))
    case = f"{name}+{other}, as a stack"
    with tempfile.TemporaryDirectory() as scratch:
        sandbox, tiny = Sandbox(Path(scratch), plugins), tiny_settings([parts[name], parts[other]])
        tiny |= sandbox.clip_settings() if parts[name].needs_text and "backbone" not in settings else {}
        tiny |= {"local_steps": None} if "local_epochs" in settings else {}
        try:
            both, *halves = (
                sandbox.job(each, tiny | dict(settings), device) for each in (f"{name}+{other}", name, other)
            )
        except InputError:
            return  # The two need different setups.
        try:
            stack = train_afresh(both)
        except RunError as error:
            yield Verdict(case, False, str(error))
            return
        models = {train_afresh(half).record.last.model_sha256 for half in halves}
        if stack.record.last.model_sha256 in models:
            yield Verdict(case, False, "trains the same model as one of its halves.")
        elif train_afresh(both, pausing=True).training() != stack.training():
            yield Verdict(case, False, "does not resume exactly.")
        else:
            yield from (
                Verdict(case, True, text) for text in ("differs from both halves", "resumes bit for bit")
            )
