"""Dealing the source domains' images to clients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feddg_bench.config.settings import MAX_CLIENTS, Settings
from feddg_bench.data import quotas
from feddg_bench.data.names import key
from feddg_bench.data.splits import Split, split_of
from feddg_bench.data.table import ImageTable
from feddg_bench.errors import InputError, first_few
from feddg_bench.store.identity import RunSpec
from feddg_bench.system import streams

_USES = ("train", "val")


@dataclass(frozen=True)
class Shard:
    """One client's images, as indices into the data set."""

    name: str
    train: Tensor
    val: Tensor


class Assignment(NamedTuple):
    """Which client gets which image, before any shuffle. No seed changes the clients' sizes."""

    names: list[str]
    holders: dict[str, list[np.ndarray]]
    """By use and then by source domain: a client for each image."""
    remedy: str
    """What to do if a client is too small."""


def count_clients(sources: int, settings: Settings) -> int:
    """The number of clients that the settings ask for."""
    return check_client_count(settings.clients or sources * settings.clients_per_domain, settings)


def check_client_count(clients: int, settings: Settings) -> int:
    if clients > MAX_CLIENTS:
        raise InputError(
            f"That makes {clients:,} clients, and the limit is {MAX_CLIENTS:,}. Lower clients_per_domain, or"
            " set clients."
        )
    if (settings.clients_per_round or 0) > clients:
        raise InputError(
            f"clients_per_round={settings.clients_per_round} is more than the {clients} clients there are."
        )
    return clients


def shards_of(table: ImageTable, spec: RunSpec) -> list[Shard]:
    """A run's clients. A centralized method has one, which holds all that it trains on."""
    split = split_of(spec)
    if not spec.method.centralized:
        return partition(table, split, spec.settings, spec.seed)
    images = _source_images(table, split)
    train, val = torch.cat(images["train"]), torch.cat(images["val"])
    name = spec.source or "all sources"
    _require_usable([name], np.array([len(train)]), len(val), split, "Add images to it.")
    return [Shard(name, train.sort().values, val.sort().values)]


def training_sizes(table: ImageTable, spec: RunSpec) -> list[int]:
    """Each client's number of training images, without dealing them."""
    if spec.method.centralized:
        return [len(shard.train) for shard in shards_of(table, spec)]
    assignment = _assign(table, split_of(spec), spec.settings)
    return np.bincount(np.concatenate(assignment.holders["train"])).tolist()


def check_partition(table: ImageTable, split: Split, settings: Settings) -> None:
    """Refuse a partition that can't be trained on, whatever the seed."""
    _assign(table, split, settings)


def has_mixed_client(table: ImageTable, split: Split, settings: Settings) -> bool:
    """Tell whether any client trains on images of two domains, whatever the seed."""
    by_domain = [np.unique(holders) for holders in _assign(table, split, settings).holders["train"]]
    return bool(np.bincount(np.concatenate(by_domain)).max() > 1)


def partition(table: ImageTable, split: Split, settings: Settings, seed: int) -> list[Shard]:
    """Deal the source images to clients."""
    names, holders, _ = _assign(table, split, settings)
    images = _source_images(table, split)
    if table.client_names is None:  # Clients that the data names keep their own images.
        for use in _USES:
            images[use] = [
                own[torch.randperm(len(own), generator=streams.generator(seed, "partition", key(name), use))]
                for name, own in zip(split.sources, images[use], strict=True)
            ]
    if settings.label_skew:
        holders = _skew_labels(table, images, holders, len(names), settings.label_skew, seed)
    train, val = (
        _indices_by_client(torch.cat(images[use]), np.concatenate(holders[use]), len(names)) for use in _USES
    )
    return [Shard(*fields) for fields in zip(names, train, val, strict=True)]


def _source_images(table: ImageTable, split: Split) -> dict[str, list[Tensor]]:
    """Return the images' indices, by use and then by source domain."""
    return {use: [table.select(domain, use) for domain in split.sources.values()] for use in _USES}


def _indices_by_client(images: Tensor, holders: np.ndarray, clients: int) -> Sequence[Tensor]:
    order = torch.from_numpy(np.lexsort((images.numpy(), holders)))
    return images[order].split(np.bincount(holders, minlength=clients).tolist())


def _assign(table: ImageTable, split: Split, settings: Settings) -> Assignment:
    images = _source_images(table, split)
    sizes = {use: list(map(len, images[use])) for use in _USES}
    if table.client_names is not None:
        assignment = _as_named(table, images)
    elif settings.clients:
        assignment = _by_total(list(split.sources), sizes, settings.clients, settings.domain_mix)
    else:
        assignment = _by_domain(list(split.sources), sizes, settings)
    clients = check_client_count(len(assignment.names), settings)
    training = np.bincount(np.concatenate(assignment.holders["train"]), minlength=clients)
    _require_usable(assignment.names, training, sum(sizes["val"]), split, assignment.remedy)
    if settings.label_skew and all(len(np.unique(own)) < 2 for own in assignment.holders["train"]):
        raise InputError(
            "label_skew shares a domain's classes among its clients, and each domain has only one. Raise"
            " clients, clients_per_domain or domain_mix."
        )
    return assignment


def _by_domain(domains: Sequence[str], sizes: dict[str, list[int]], settings: Settings) -> Assignment:
    """A share `domain_mix` of each domain goes evenly to all clients, and the rest to the domain's own."""
    each, clients = settings.clients_per_domain, count_clients(len(domains), settings)
    holders: dict[str, list[np.ndarray]] = {use: [] for use in _USES}
    for use in _USES:
        dealt = 0
        for position, size in enumerate(sizes[use]):
            mixed, turns = round(settings.domain_mix * size), np.arange(size)
            # Each domain goes on where the last stopped, so the remainders even out.
            to_all = (dealt + turns[:mixed]) % clients
            to_own = position * each + turns[: size - mixed] % each
            holders[use].append(np.concatenate([to_all, to_own]))
            dealt += mixed
    names = [name for domain in domains for name in _client_names(domain, each)]
    if each > 1:
        return Assignment(names, holders, "Lower clients_per_domain.")
    remedy = "Add images to that domain, remove it, or set clients so that small domains share a client."
    return Assignment(names, holders, remedy)


def _by_total(domains: Sequence[str], sizes: dict[str, list[int]], clients: int, mix: float) -> Assignment:
    """The training images go by the ICLR 2024 benchmark's rule, and the validation images follow them."""
    trained = {name: size for name, size in zip(domains, sizes["train"], strict=True) if size}
    owners = dict(zip(trained, quotas.owners_of_domains(list(trained.values()), clients), strict=True))
    everyone = np.arange(clients)
    holders: dict[str, list[np.ndarray]] = {use: [] for use in _USES}
    for place, name in enumerate(domains):
        own = owners.get(name) or everyone.tolist()
        train, val = (quotas.mixed_shares(sizes[use][place], own, clients, mix) for use in _USES)
        holders["train"].append(everyone.repeat(quotas.rounded_down(train)))
        holders["val"].append(everyone.repeat(quotas.rounded_evenly(val, place)))
    if clients < len(owners):
        names = [f"client {index}" for index in range(clients)]
    else:
        names = [name for domain, own in owners.items() for name in _client_names(domain, len(own))]
    return Assignment(names, holders, "Lower clients.")


def _client_names(domain: str, count: int) -> list[str]:
    return [domain] if count == 1 else [f"{domain}/{number}" for number in range(count)]


def _as_named(table: ImageTable, images: dict[str, list[Tensor]]) -> Assignment:
    """Each image stays with the client that the data names."""
    assert table.client_names is not None
    given = {use: [table.columns["client"][own.numpy()] for own in images[use]] for use in _USES}
    present = np.unique(np.concatenate([own for use in _USES for own in given[use]]))
    names = [table.client_names[number] for number in present]
    if "" in names:
        raise InputError("Some source images have no client. Fill the column client, or remove it.")
    holders = {use: [present.searchsorted(own) for own in given[use]] for use in _USES}
    return Assignment(names, holders, "Merge it with another in the column client, or set clients.")


def _skew_labels(
    table: ImageTable,
    images: dict[str, list[Tensor]],
    holders: dict[str, list[np.ndarray]],
    clients: int,
    alpha: float,
    seed: int,
) -> dict[str, list[np.ndarray]]:
    """Assign the images again, so that each client has its own class shares and as many images as before."""
    random = np.random.RandomState(streams.generator(seed, "label skew").initial_seed())
    classes = table.classes
    logits = quotas.dirichlet_logits(alpha, (clients, classes), random)
    skewed: dict[str, list[np.ndarray]] = {use: [] for use in _USES}
    for use in _USES:
        held = np.zeros((clients, classes), int)
        for own, before in zip(images[use], holders[use], strict=True):
            labels = table.labels[own].numpy()
            sizes, stock = np.bincount(before, minlength=clients), np.bincount(labels, minlength=classes)
            counts = quotas.fill_by_class(sizes, stock, logits, random)
            holders_in_class_order = np.tile(np.arange(clients), classes).repeat(counts.T.ravel())
            after = np.empty_like(before)
            after[labels.argsort(kind="stable")] = holders_in_class_order
            skewed[use].append(after)
            held += counts
        logits = np.log(held + 1e-6)  # A client validates on the classes that it trains on, while they last.
    return skewed


def _require_usable(names: Sequence[str], training: np.ndarray, val: int, split: Split, remedy: str) -> None:
    if (fewest := training.min()) < 2:
        raise InputError(
            f"The client {names[int(training.argmin())]} would have {fewest} training image(s), and BatchNorm"
            f" needs 2. {remedy}"
        )
    if not val:
        raise InputError(
            f"With {first_few(list(split.targets))} held out, no validation images are left. Some class needs"
            " two images."
        )
