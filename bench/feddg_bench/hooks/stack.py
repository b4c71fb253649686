"""Several methods as one. Each is handed its own memory, messages and extras, as if it ran alone."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from feddg_bench.errors import InputError, RunError
from feddg_bench.hooks.network import Network
from feddg_bench.hooks.parts import FEATURE_HOOKS, Auxiliary, Method, overrides
from feddg_bench.hooks.stacking import HOOKS, NESTED, owns
from feddg_bench.hooks.tensors import Tensors, prefixed, section
from feddg_bench.hooks.views import TRAIN_LOSS, Batch, Client, Score, Server, Setup, Update

if TYPE_CHECKING:
    from feddg_bench.config.settings import Settings

View = TypeVar("View", Client, Server)


@dataclass
class _Turn:
    """What a stack notes while its methods work on one client, or on one merge."""

    fields: dict[str, dict[str, Any]]
    """For each method, its own values for the fields of the client or the server."""
    extras: dict[str, Any] = field(default_factory=dict)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    features: Tensor | None = None


class Stack(Method):
    """Runs methods that `stacking.conflict` has passed. Their tensors are stored under their names."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        order = sorted(methods, key=lambda name: (methods[name].stack_order, name))
        self._members = {name: _linked(methods[name], name, self) for name in order}
        self._takers = {hook: [n for n in order if overrides(methods[n], hook)] for hook in HOOKS}
        self._nests = {
            hook: sorted(self._takers[hook], key=lambda n: (owns(type(methods[n]), hook), -order.index(n)))
            for hook in NESTED
        }
        """For each hook, its methods from the outermost to the innermost."""
        self._turn = _Turn({})
        vars(self).update(
            name="+".join(methods),
            local=tuple(entry for method in methods.values() for entry in _as_tuple(method.local)),
            needs_pixels=any(method.needs_pixels for method in methods.values()),
            needs_text=any(method.needs_text for method in methods.values()),
            needs_mixed_clients=any(method.needs_mixed_clients for method in methods.values()),
            default_settings={
                k: v for method in methods.values() for k, v in method.default_settings.items()
            },
        )

    def taking(self, hook: str) -> list[tuple[str, Any]]:
        """The methods that override a hook, with their names, in the order in which they apply."""
        return [(name, self._members[name]) for name in self._takers[hook]]

    def require_separate_locals(self, names_of: Callable[[Method], Iterable[str]]) -> None:
        """Refuse methods that keep the same tensor local, as one of them would then add nothing."""
        owners: dict[str, str] = {}
        for name, method in self._members.items():
            for tensor in names_of(method):
                if (owner := owners.setdefault(tensor, name)) != name:
                    raise InputError(f"{owner} and {name} both keep {tensor} local, so they don't stack.")

    # Before round 0

    def build(self, model: Network, setup: Setup) -> Network:
        added: dict[nn.Module, str] = {}
        for name, method in self.taking("build"):
            before = _layers_beside_the_backbone(model)
            try:
                model = method.build(model, setup)
            except ValueError as error:
                raise ValueError(f"for {name}, {error}") from error
            if not isinstance(model, Network):
                raise ValueError(f"{name}.build must return the model")
            after = _layers_beside_the_backbone(model)
            for layer in added.keys() - after:
                raise ValueError(
                    f"in the hook `build`, {name} replaces a layer that {added[layer]} has added"
                )
            added |= dict.fromkeys(after - before, name)
        passing_over = [name for hook in FEATURE_HOOKS for name in self._takers[hook]]
        if passing_over and (type(model).forward is not Network.forward or "forward" in vars(model)):
            raise ValueError(
                f"{passing_over[0]} would pass over the network's own forward, which `build` has set"
            )
        return model

    def auxiliary(self) -> Auxiliary | None:
        return next((method.auxiliary() for _, method in self.taking("auxiliary")), None)

    def share(self, model: Network, client: Client) -> Tensors:
        shares: Tensors = {}
        with self._on_client(client):
            for name, method in self.taking("share"):
                shares |= _marked(name, method.share(model.eval(), self._view(name, client)) or {})
        return shares

    def merge_shares(self, server: Server, shares: Sequence[Tensors]) -> Sequence[Tensors]:
        merged = []
        with self._on_server(server):
            for name, method in self.taking("merge_shares"):
                own = [section(name, share) for share in shares]
                merged += [
                    _marked(name, entry) for entry in method.merge_shares(self._view(name, server), own)
                ]
                # In place, since the channel knows a client's own share by its identity.
                for share in shares:
                    for key in [key for key in share if key.partition("/")[0] == name]:
                        del share[key]
        return [*shares, *merged]

    # At the start of a round

    def survey(self, model: Network, client: Client) -> Tensors:
        with self._on_client(client):
            return _joined(
                (name, method.survey(model.train(), self._view(name, client)))
                for name, method in self.taking("survey")
            )

    def broadcast(self, server: Server, surveys: Sequence[Tensors]) -> Tensors:
        with self._on_server(server):
            return _joined(
                (name, method.broadcast(self._view(name, server), [section(name, each) for each in surveys]))
                for name, method in self.taking("broadcast")
            )

    def client_messages(self, server: Server, surveys: Mapping[int, Tensors]) -> Mapping[int, Tensors]:
        messages: dict[int, Tensors] = {}
        with self._on_server(server):
            for name, method in self.taking("client_messages"):
                own = {index: section(name, survey) for index, survey in surveys.items()}
                for index, message in method.client_messages(self._view(name, server), own).items():
                    messages.setdefault(index, {}).update(prefixed(name, message))
        return messages

    # On a client

    def custom_parameter_groups(self, model: Network, settings: "Settings") -> Sequence[dict[str, Any]]:
        methods = self.taking("custom_parameter_groups")
        return [group for _, method in methods for group in method.custom_parameter_groups(model, settings)]

    def further_optimizers(self, model: Network, settings: "Settings") -> Mapping[str, Optimizer]:
        methods = self.taking("further_optimizers")
        return _joined((name, method.further_optimizers(model, settings)) for name, method in methods)

    def client_train(self, model: Network, client: Client) -> Tensors:
        with self._on_client(client):
            self._enter("client_train", None, model, client)
            extras = self._turn.extras
            for name, method in self.taking("finish"):
                if name not in extras:  # One that has a `client_train` has finished in that.
                    extras[name] = method.finish(model, self._view(name, client))
            self._require_all_ran(
                "client_train", "batches", "augment", "gradients", "loss", "loss_of_features"
            )
            return _joined(extras.items())

    def batches(self, client: Client) -> Iterable[Batch]:
        return self._enter("batches", None, client)

    def augment(self, model: Network, batch: Batch, client: Client) -> Batch:
        return self._enter("augment", None, model, batch, client)

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        self._enter("gradients", None, model, batch, client)

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        """Add every penalty to the nested losses, on the features of the pass that those have made."""
        if not self._takers["penalty_on_features"]:
            return self._enter("loss", None, model, batch, client)
        with self._noting_features(model, batch.images):
            loss = self._enter("loss", None, model, batch, client)
        features = model.features(batch.images) if self._turn.features is None else self._turn.features
        if len(features) > len(batch.labels):  # A method has appended copies to the batch.
            features = features[: len(batch.labels)]
        for name, method in self.taking("penalty_on_features"):
            penalty = _own(method, "penalty_on_features")(model, features, batch, self._view(name, client))
            self._turn.calls["penalty_on_features", name] += 1
            loss = loss if penalty is None else loss + penalty
        return loss

    def loss_of_features(self, model: Network, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        self._turn.features = features
        return self._enter("loss_of_features", None, model, features, labels, client)

    def client_eval(self, model: Network, batches: Iterable[Batch]) -> Score:
        return self._enter("client_eval", None, model, batches)

    # On the server

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        with self._on_server(server):
            self._turn.extras = {update.client: update.extras for update in updates}  # type: ignore[misc]
            merged = self._enter("aggregate", None, server, updates, weights)
            self._require_all_ran("aggregate")
            return merged

    def export(self, server: Server) -> Tensors | None:
        with self._on_server(server):
            return next(
                (method.export(self._view(name, server)) for name, method in self.taking("export")), None
            )

    # The nested hooks

    def _enter(self, hook: str, caller: str | None, *arguments: Any) -> Any:
        """Run a hook of the method inside the caller, of the outermost one, or at the core FedAvg's."""
        nest = self._nests[hook]
        inside = nest[nest.index(caller) + 1 :] if caller in nest else nest
        if not inside:
            return self._core(hook, *arguments)
        name = inside[0]
        self._turn.calls[hook, name] += 1
        if hook == "aggregate":
            server, updates, weights = arguments
            extras: Mapping[Any, Tensors] = self._turn.extras
            own = [replace(update, extras=section(name, extras.get(update.client, {}))) for update in updates]
            arguments = self._view(name, server), own, weights
        elif hook != "client_eval":
            arguments = *arguments[:-1], self._view(name, arguments[-1])
        result = _own(self._members[name], hook)(*arguments)
        if hook == "client_train":
            self._turn.extras[name] = result
        return result

    def _core(self, hook: str, *arguments: Any) -> Any:
        if hook != "loss":
            return getattr(Method, hook)(self, *arguments)
        model, batch, client = arguments
        if not any(self._takers[each] for each in FEATURE_HOOKS):
            return F.cross_entropy(model(batch.images), batch.labels)
        return self.loss_of_features(model, model.features(batch.images), batch.labels, client)

    def _require_all_ran(self, *hooks: str) -> None:
        """Fail the run if a method has kept another from having its effect, as only running it can show."""
        calls = self._turn.calls
        for hook in hooks:
            for outer, inner in pairwise(self._nests[hook]):
                if calls[hook, inner] < calls[hook, outer]:
                    raise RunError(
                        f"{outer} can't stack with {inner}: its `{hook}` doesn't always call super()."
                    )
        for hook in [*hooks, "penalty_on_features"] if "loss" in hooks else hooks:
            for name in self._takers[hook]:
                has_own_loop = name in self._takers["client_train"]
                if not calls[hook, name] and not has_own_loop:
                    raise RunError(f"In {self.name}, the other methods never run {name}'s hook `{hook}`.")

    @contextmanager
    def _noting_features(self, model: Network, images: Tensor) -> Iterator[None]:
        """Note the batch's features also where a method computes the whole loss itself."""
        features, shadowed = model.features, vars(model).get("features")

        def noting(given: Tensor) -> Tensor:
            found = features(given)
            if given is images and found.requires_grad:
                self._turn.features = found
            return found

        self._turn.features, vars(model)["features"] = None, noting
        try:
            yield
        finally:
            del vars(model)["features"]
            vars(model).update({"features": shadowed} if shadowed else {})

    # Each method's own view

    def _view(self, name: str, view: View) -> View:
        return replace(view, **self._turn.fields[name])

    @contextmanager
    def _on_client(self, client: Client) -> Iterator[None]:
        def own_fields(name: str) -> dict[str, Any]:
            def log(key: str, value: Tensor | float) -> None:
                client.log(key if key == TRAIN_LOSS else f"{name}.{key}", value)

            return {
                "broadcast": section(name, client.broadcast),
                "message": section(name, client.message),
                "shared": shared_by(name, client.shared),
                "further_optimizers": section(name, client.further_optimizers),  # type: ignore[arg-type]
                "log": log,
            }

        with self._with_memories(client.memory, own_fields):
            yield

    @contextmanager
    def _on_server(self, server: Server) -> Iterator[None]:
        def own_fields(name: str) -> dict[str, Any]:
            return {"last_extras": lambda index: section(name, server.last_extras(index))}

        with self._with_memories(server.memory, own_fields):
            yield

    @contextmanager
    def _with_memories(self, memory: Tensors, own_fields: Callable[[str], dict[str, Any]]) -> Iterator[None]:
        fields = {name: own_fields(name) | {"memory": section(name, memory)} for name in self._members}
        self._turn = _Turn(fields)
        yield
        memory.clear()
        memory.update(_joined((name, own["memory"]) for name, own in fields.items()))
        self._turn = _Turn({})


def stacked(methods: Mapping[str, Method]) -> Method:
    """Make one method of these, by their names. A single one stays as it is."""
    return Stack(methods) if len(methods) > 1 else next(iter(methods.values()))


def shared_by(name: str, shared: Sequence[Tensors]) -> list[Tensors]:
    """One method's entries among those that a stack has published."""
    return [section(name, entry) for entry in shared if name in entry]


def _marked(name: str, entry: Tensors) -> Tensors:
    """Put an entry under a method's name, with a mark of no size, so that an empty one keeps its place."""
    return prefixed(name, entry) | {name: torch.empty(0)}


def _joined(by_method: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for name, own in by_method for key, value in prefixed(name, own or {}).items()}


def _as_tuple(local: Any) -> tuple[Any, ...]:
    return (local,) if isinstance(local, str | type) else tuple(local)


def _layers_beside_the_backbone(model: Network) -> set[nn.Module]:
    children = (child for name, child in model.named_children() if name != "backbone")
    return {layer for child in children for layer in child.modules() if not isinstance(layer, nn.Identity)}


def _own(member: Method, hook: str) -> Any:
    """A linked method's hook as its own class has it."""
    return getattr(super(type(member), member), hook)


def _linked(method: Method, name: str, stack: Stack) -> Method:
    """Copy a method so that its `self.HOOK` means the whole stack's, and `super().HOOK` the next method's."""

    def to_the_stack(hook: str) -> Callable[..., Any]:
        return lambda self, *given, **named: getattr(stack, hook)(*given, **named)

    def to_the_next(hook: str) -> Callable[..., Any]:
        signature = inspect.signature(getattr(Method, hook))

        def call(self: Method, *given: Any, **named: Any) -> Any:
            arguments = signature.bind(self, *given, **named).args[1:] if named else given
            result = stack._enter(hook, name, *arguments)
            return self.finish(*arguments) if hook == "client_train" else result

        return call

    below = type("Next", (Method,), {hook: to_the_next(hook) for hook in NESTED})
    above = {hook: to_the_stack(hook) for hook in NESTED if hook != "client_train"}
    # The stack adds each penalty once, whoever asks for it.
    above["penalty_on_features"] = Method.penalty_on_features
    linked, own = copy.copy(method), type(method)
    named = {"name": own.name, "title": own.title, "__module__": own.__module__}
    object.__setattr__(linked, "__class__", type(own.__name__, (own, below), above | named))
    return linked
