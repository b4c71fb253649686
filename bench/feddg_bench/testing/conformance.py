"""The promises that every recipe must keep, checked in a few tiny rounds on generated images."""

import copy
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from feddg_bench.config.layers import flatten
from feddg_bench.config.plugins import describe
from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.config.request import AnyPath, paths
from feddg_bench.engine.jobs import Job
from feddg_bench.hooks.parts import Backbone, Method
from feddg_bench.hooks.tensors import Tensors, copies_on
from feddg_bench.hooks.views import Server, Update
from feddg_bench.system import streams
from feddg_bench.testing import strict_device
from feddg_bench.testing.tiny import Sandbox, score_again, tiny_settings, train_afresh

_PARTICIPATION = {"full": {}, "partial": {"clients_per_domain": 2, "clients_per_round": 3}}

_plain_models: dict[tuple[str, str], str] = {}
"""The digest of FedAvg's model, by run id and device. All recipes are compared with the same few runs."""


class Verdict(NamedTuple):
    case: str
    """The recipe, and how many of the clients take part."""
    held: bool | None
    """None if it could not be checked."""
    finding: str
    """The promise that was kept, or how it was broken."""


def check_conformance(
    recipe: str,
    *,
    plugins: AnyPath | Iterable[AnyPath] = (),
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
) -> None:
    """Raise AssertionError, naming the promise, unless the recipe keeps them all.

    With and without GA, and with full and partial participation, it must repeat and resume bit for bit,
    honour the weights that it is given, ignore the target, and differ from FedAvg. It must also leave no
    tensor on the CPU that a GPU would refuse. `settings` override those of the tiny runs, for a method that
    needs, say, more rounds.
    """
    for case, held, finding in verdicts(recipe, paths(plugins), settings or {}, device):
        if held is False:
            raise AssertionError(f"{case}, {finding}")


def verdicts(recipe: str, plugins: list[Path], settings: Mapping[str, Any], device: str) -> Iterator[Verdict]:
    """Check each promise in each case, up to the first that is broken."""
    registry, changes = Registry(plugins), flatten(settings)
    parts = [registry.find(name) for name in registry.parse(recipe)]
    if backbones := [part.name for part in parts if issubclass(part, Backbone)]:  # Tried under FedAvg.
        recipe, changes = DEFAULT_METHOD, {"backbone": backbones[0]} | changes
    methods = [part for part in parts if issubclass(part, Method)]
    is_reference = any(method.centralized or not method.trains for method in methods)
    unweighted = is_reference or any(kind_of(part) == "weighting" for part in parts)
    endings = [""] if unweighted else ["", "+ga"]
    tiny = flatten(tiny_settings(parts)) | ({"local_steps": None} if "local_epochs" in changes else {})
    with tempfile.TemporaryDirectory() as scratch:
        sandbox = Sandbox(Path(scratch), plugins)
        if any(method.needs_text for method in methods) and "backbone" not in changes:
            tiny |= sandbox.clip_settings()
        for participation, clients in _PARTICIPATION.items():
            for ending in endings:
                case = f"{recipe}{ending}, with {participation} participation"
                try:
                    for promise in _kept_promises(sandbox, recipe, ending, tiny | clients | changes, device):
                        yield Verdict(case, True, promise)
                except _Broken as broken:
                    yield Verdict(case, False, str(broken))
                    return
        if device == "cpu":
            yield device_verdict(sandbox, recipe, tiny | changes)


def device_verdict(sandbox: Sandbox, recipe: str, settings: Mapping[str, Any]) -> Verdict:
    """Train, pause and resume on a stand-in for a GPU, which refuses tensors that were left on the CPU."""
    case = f"{recipe}, on a stand-in for a GPU"
    if not strict_device.is_supported():
        return Verdict(case, None, f"torch {torch.__version__} can't run the stand-in.")
    job = sandbox.job(recipe, settings, "cpu")
    try:
        with strict_device.strict_device() as device:
            train_afresh(job, pausing=True, device=device)
    except strict_device.WrongDevice as error:
        return Verdict(case, False, f"would fail. {describe(error)}")
    return Verdict(case, True, "keeps its tensors on the device")


class _Broken(Exception):
    """Says how a promise was broken."""


def _kept_promises(
    sandbox: Sandbox, recipe: str, ending: str, settings: Mapping[str, Any], device: str
) -> Iterator[str]:
    job, tilts = sandbox.job(recipe + ending, settings, device), list[bool]()
    expected = train_afresh(job, in_place_of=lambda method: _watching_weights(method, tilts))
    scores_again = score_again(job, expected.record)

    # When all is well, one more run answers three questions. Otherwise further runs tell them apart.
    other_target = sandbox.job(recipe + ending, settings, device, target_seed=1)
    if train_afresh(other_target, pausing=True).training() != expected.training():
        raise _Broken(_why_runs_differ(job, other_target))
    yield from ("repeats bit for bit", "resumes bit for bit", "ignores the target domain")

    if scores_again != expected.target_scores():
        raise _Broken("gives another score on the target each time.")
    yield "gives the same score on the target each time"

    if not all(tilts):
        raise _Broken(
            "does not honour its weights: more weight on a client must bring the merged model nearer to"
            " that client's."
        )
    if tilts:
        yield "honours its weights"

    shared = {
        name: value
        for name, value in settings.items()
        if name.rpartition(".")[0] in ("", settings.get("backbone"))
    }
    plain = sandbox.job(DEFAULT_METHOD + ending, shared, device)
    if plain.spec.id != job.spec.id:
        if (key := (plain.spec.id, device)) not in _plain_models:
            _plain_models[key] = train_afresh(plain).record.last.model_sha256
        if _plain_models[key] == expected.record.last.model_sha256:
            raise _Broken("trains the same model as FedAvg. Is it switched on?")
        yield "trains another model than FedAvg"


def _why_runs_differ(job: Job, other_target: Job) -> str:
    expected = train_afresh(job).training()
    if train_afresh(job).training() != expected:
        return "does not repeat. Draw random numbers only from the global generators, inside hooks."
    if train_afresh(other_target).training() != expected:
        return "depends on the target domain."
    return "does not resume exactly. Keep state in `memory`, not on `self`, a module or a global."


def _watching_weights(method: Method, tilts: list[bool]) -> Method:
    """Have the method also try round 0's merge with most weight on one client or another."""
    merge = method.aggregate

    def merged_for(favourite: int, server: Server, updates: Sequence[Update]) -> Tensors:
        """Merge copies, and with a random stream of its own, so that the run goes on as it would have."""
        device = server.start[server.trainable[0]].device
        spares = [
            Update(update.client, _copy(update.model, device), copies_on(update.extras, device))
            for update in updates
        ]
        tilted = [0.9 if index == favourite else 0.1 / (len(updates) - 1) for index in range(len(updates))]
        with streams.seeded("tilted merge", device=device):
            return merge(dataclasses.replace(server, memory=copies_on(server.memory, device)), spares, tilted)

    def aggregate(server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        if server.round == 0 and len(updates) > 1 and method.trains:
            first, second = (merged_for(favourite, server, updates) for favourite in (0, 1))
            moves = [
                (first[name] - second[name]) * (updates[0].model[name] - updates[1].model[name])
                for name in server.trainable
            ]
            tilts.append(bool(torch.stack([move.sum() for move in moves]).sum() > 0))
        return merge(server, updates, weights)

    # Not a subclass, for which a method may take another path.
    vars(method)["aggregate"] = aggregate
    return method


def _copy(model: Tensors, device: torch.device) -> Tensors:
    """Copy a state that also answers for frozen tensors, and keep it doing so."""
    spare = copy.copy(model)
    spare.update(copies_on(model, device))
    return spare
