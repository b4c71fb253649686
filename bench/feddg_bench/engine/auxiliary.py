"""A method's auxiliary network: trained by FedAvg before round 0, and stored for other runs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from feddg_bench.config.settings import PER_ROW_SETTINGS, as_stored
from feddg_bench.config.values import portable
from feddg_bench.data.splits import split_of
from feddg_bench.engine.channel import Ledger
from feddg_bench.engine.clients import Clients
from feddg_bench.engine.loop import Loop
from feddg_bench.engine.optimizers import Optimizers
from feddg_bench.hooks.parts import Auxiliary, Method, Weighting
from feddg_bench.hooks.stack import Stack, shared_by
from feddg_bench.hooks.tensors import Tensors, digest
from feddg_bench.hooks.views import Client, Federation
from feddg_bench.models.replica import Replica
from feddg_bench.store.checkpoint import Checkpoint
from feddg_bench.store.identity import RunSpec
from feddg_bench.system.files import json_digest

# The classifier's own optimisation, which no built-in auxiliary network reads.
_UNREAD_BY_BUILT_INS = {*PER_ROW_SETTINGS, "rounds", "track_target"} - {"batch_size"}


@dataclasses.dataclass(frozen=True)
class _FedAvgOf(Method):
    helper: Auxiliary

    def client_train(self, model: Any, client: Client) -> Tensors:
        self.helper.client_train(model, client)
        return {}


class _BySize(Weighting):
    def weights(self, federation: Federation) -> Tensor:
        return federation.sizes


def train_auxiliary(helper: Auxiliary, owners: Clients, spec: RunSpec, results: Path, wait: bool) -> Ledger:
    """Train `owners.auxiliary`, or load it as far as another run has come. Return its ledger.

    Without `wait`, raise filelock's Timeout if another process is training it.
    """
    if isinstance(stack := owners.task.method, Stack):  # It is one method's network, as if that ran alone.
        ((name, _),) = stack.taking("auxiliary")
        spec = spec.replace(method=next(member for member in spec.method.members if member.name == name))
        owners = dataclasses.replace(owners, shared=shared_by(name, owners.shared))
    network, device = owners.auxiliary, owners.task.device
    task = dataclasses.replace(
        owners.task,
        replica=Replica(network, device, frozen=_frozen_layers(network)),
        method=_FedAvgOf(helper),
        weighting=_BySize(),
        optimizers=lambda round: Optimizers(network, helper.optimizer(network)),
        averages_local=False,
        is_classifier=False,
    )
    folder = results / "auxiliary" / auxiliary_id(helper, spec, owners.shared)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "owner.lock").acquire(blocking=wait):
        clients = dataclasses.replace(owners, task=task, checkpoint=Checkpoint(folder / "checkpoint", device))
        loop = Loop(clients, len(split_of(spec).sources))
        for _ in loop.rounds(helper.rounds):
            pass
        task.replica.load(loop.server.model).eval()
        if loop.checkpoint.rounds == helper.rounds:  # One more commit marks it as assessed.
            with task.seeded("assess"):
                loop.ledger.diagnostics = dict(
                    helper.assess(network, clients.validation_batches(), clients.shared)
                )
            if helper.rounds:  # Each client is sent the trained network.
                for index in range(len(clients.shards)):
                    loop.channel.send_model(index, loop.server.model)
            loop.checkpoint.commit(loop.ledger.model_dump())
    network.eval().requires_grad_(False)
    return loop.ledger


def auxiliary_id(helper: Auxiliary, spec: RunSpec, shared: Sequence[Tensors]) -> str:
    """Hash all that the network can depend on. For a plugin, that is all that its hooks can read."""
    method, settings = spec.method, as_stored(spec.settings)
    # The class's name is in it, so renaming a built-in one would orphan its stored networks.
    identity: list[object] = [
        [type(helper).__qualname__, method.version, method.code, portable(dataclasses.asdict(helper))],
        [spec.data.fingerprint, spec.data.split_sha256, spec.source or spec.target, spec.seed],
        {name: value for name, value in settings.items() if method.code or name not in _UNREAD_BY_BUILT_INS},
        [method.id, *map(digest, shared)] if method.code else None,
    ]
    if spec.backbone_code:
        identity.append(spec.backbone_code)
    return json_digest(identity)[:16]


def _frozen_layers(network: nn.Module) -> list[str]:
    """The frozen weights, and the buffers of their layers."""
    layers = {name.rpartition(".")[0] for name, w in network.named_parameters() if not w.requires_grad}
    return [name for name in network.state_dict() if name.rpartition(".")[0] in layers]
