"""A checked, split and fingerprinted data set, ready for workers to open."""

import hashlib
import io
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feddg_bench.config.settings import Settings
from feddg_bench.data import findings
from feddg_bench.data.cache import fill_digests
from feddg_bench.data.cached import DataFiles
from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import key
from feddg_bench.data.pixels import Pixels, cached_pixels
from feddg_bench.data.roles import domains_of
from feddg_bench.errors import InputError, first_few
from feddg_bench.store.identity import DataSpec
from feddg_bench.system.files import json_digest, write_atomically

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """The readable images of a listing, each with its split, and what was found on the way."""

    spec: DataSpec
    items: list[Item]
    """In an order that follows from content alone."""
    pixels: Pixels
    unreadable: list[str]
    """Each image that was left out, with the reason."""
    warnings: list[str]
    notes: list[str]


def prepare(listing: Listing, side: int, cache: Path, cropped: bool = False) -> Dataset:
    """Decode and split the images. Unreadable ones are named and left out, for the caller to judge."""
    domains = domains_of(listing)
    unreadable = fill_digests(listing.items, listing.location, cache)
    found = [item for item in listing.items if item.digest]
    if not found:
        raise InputError(
            f"None of the images exists, such as {listing.items[0]}. --data can name their folder."
        )
    pixels = cached_pixels(found, side, cache, cropped)
    unreadable += [(item, pixels.errors[item.digest]) for item in found if item.digest in pixels.errors]

    keys = {name: key(name) for name in {item.domain for item in found} | {item.label for item in found}}
    items = [item for item in found if item.digest not in pixels.errors]
    items.sort(
        key=lambda item: (keys[item.domain], keys[item.label], item.digest, item.split or "", item.client)
    )
    names = [domain.name for domain in domains]
    origin = _complete_split(listing, items)
    natural_clients = _natural_clients(items, names)
    spec = DataSpec(
        name=listing.name,
        title=listing.full_title,
        domains=names,
        letters=[domain.letter for domain in domains],
        classes=sorted({item.label for item in items}, key=key),
        images=len(items),
        skipped=len(unreadable),
        fingerprint=json_digest([(keys[item.domain], keys[item.label], item.digest) for item in items]),
        split=origin,
        split_sha256=_split_digest(listing, items, names, bool(natural_clients)),
        fixed_validation=listing.fixed_validation,
        fixed_targets=listing.fixed_targets,
        natural_clients=natural_clients,
        class_subset=listing.class_subset,
    )
    warnings = list(listing.warnings)
    if listing.known and not listing.class_subset:
        warnings += findings.unusual_counts(listing.known, items)
    if not listing.fixed_targets:
        warnings += findings.domains_named_as_splits(names)
    warnings += findings.absent_classes(spec, items) + findings.exact_copies(items)
    reasons = [f"{item}: {reason}" for item, reason in unreadable]
    return Dataset(spec, items, pixels, reasons, warnings, listing.notes)


def prepare_under(listing: Listing, settings: Settings, cache: Path) -> Dataset:
    """Prepare the images as a backbone takes them, and with the split that the settings ask for."""
    return with_seeded_split(prepare(listing, settings.image_size, cache, settings.has_clip), settings)


def with_seeded_split(dataset: Dataset, settings: Settings) -> Dataset:
    """Cut each domain into the settings' shares, if they have any."""
    if settings.test_share and not settings.val_share:
        raise InputError("test_share is part of a new split, so it needs a val_share too.")
    if not settings.val_share:
        return dataset
    shares = [settings.val_share, settings.test_share]
    if sum(shares) >= 1:
        raise InputError("val_share and test_share leave no images to train on. Their sum must be below 1.")
    if settings.fixed_split:
        raise InputError("val_share would replace the split that --split fixed asks for. Drop one.")
    if dataset.spec.natural_clients:
        raise InputError("val_share would cut across the data's own clients. Drop it, or set clients.")
    for domain in dataset.spec.domains:
        _cut_into_shares([item for item in dataset.items if item.domain == domain], *shares)
    percents = "/".join(f"{100 * share:.10g}" for share in (1 - sum(shares), *shares) if share)
    split = {
        "split": f"seeded {percents}",
        "split_sha256": json_digest([[key(domain) for domain in dataset.spec.domains], shares]),
    }
    return replace(dataset, spec=dataset.spec.model_copy(update=split), notes=[])


def _cut_into_shares(items: Sequence[Item], val_share: float, test_share: float) -> None:
    """Give a domain's splits their sizes, rounded down but for training's. A run's seed deals them again."""
    val, test = (math.floor(round(share * len(items), 6)) for share in (val_share, test_share))
    if not val or (test_share and not test):
        raise InputError(
            f"{items[0].domain} has {len(items)} image(s), so {'test_share' if val else 'val_share'} takes"
            " none of them. Raise it."
        )
    for place, item in enumerate(sorted(items, key=lambda item: item.digest)):
        item.split = "val" if place < val else "test" if place < val + test else "train"


def prepare_for_training(
    listing: Listing, targets: Sequence[str], settings: Settings, cache: Path, skip_unreadable: bool
) -> Dataset:
    """Prepare the images, print the warnings, and refuse data that these targets can't be scored on."""
    dataset = prepare_under(listing, settings, cache)
    if dataset.unreadable:
        listed = first_few(dataset.unreadable, 10, "\n  ")
        named = f"{len(dataset.unreadable)} image(s) can't be read:\n  {listed}"
        if not skip_unreadable:
            raise InputError(f"{named}\nReplace them, or add --skip-unreadable to go on without them.")
        log.warning(f"{named}\nThey are skipped.")
    for warning in dataset.warnings:
        log.warning(warning)
    for note in dataset.notes:
        log.info(note)
    findings.require_classes_to_learn(dataset.spec, dataset.items, targets, settings)
    return dataset


def _complete_split(listing: Listing, items: Sequence[Item]) -> str:
    """Hold out validation images where the data gives none. Return the split's origin, for records."""
    if listing.fixed_targets and any(item.split == "val" for item in items):
        return listing.split_origin  # A fixed split may validate on only some of its sources.
    seeded = _fill_validation(items, listing.known.validation_share if listing.known else 0.1)
    if len(seeded) == len(domains_of(listing)) and not listing.fixed_targets:
        return "seeded"
    return f"{listing.split_origin} and seeded" if seeded else listing.split_origin


def _split_digest(listing: Listing, items: Sequence[Item], domains: Sequence[str], has_clients: bool) -> str:
    """Hash all that decides an image's role. The domains' order counts, as it numbers clients and targets."""
    parts: list[object] = [list(map(key, domains)), [item.split for item in items]]
    if listing.fixed_targets:
        parts += [list(map(key, listing.fixed_validation)), list(map(key, listing.fixed_targets))]
    if has_clients:
        parts.append([item.client for item in items])
    return json_digest(parts)


def _natural_clients(items: Sequence[Item], domains: Sequence[str]) -> list[tuple[int, list[int]]]:
    """Count the named clients by the domains in which they have images to train or validate on."""
    spans = defaultdict(set)
    for item in items:
        if item.client and item.split != "test":
            spans[item.client].add(item.domain)
    counts = Counter(tuple(sorted(map(domains.index, span))) for span in spans.values())
    return [(counts[places], list(places)) for places in sorted(counts)]


def _fill_validation(items: Sequence[Item], share: float) -> set[str]:
    """Give each domain that has no validation images a share of each class. Return those domains."""
    has_own = {item.domain for item in items if item.split == "val"}
    classes = defaultdict(list)
    for item in items:
        item.split = item.split or "train"
        if item.domain not in has_own and item.split == "train":
            classes[item.domain, item.label].append(item)
    for members in classes.values():
        # A shuffle that no file name, listing order or library version can change. Copies stay together.
        copies = Counter(item.digest for item in members)
        ranked = sorted(copies, key=lambda digest: hashlib.sha256(f"split 0 {digest}".encode()).digest())
        held_out, count = set(), 0
        for digest in ranked[:-1]:
            if count >= max(1, round(share * len(members))):
                break
            held_out.add(digest)
            count += copies[digest]
        for item in members:
            item.split = "val" if item.digest in held_out else "train"
    return {item.domain for item in items} - has_own


def save_for_workers(dataset: Dataset, side: int, cache: Path) -> DataFiles:
    """Write the table that `ImageTable` opens."""
    spec, items, pixels = dataset.spec, dataset.items, dataset.pixels
    domains = {name: index for index, name in enumerate(spec.domains)}
    labels = {name: index for index, name in enumerate(spec.classes)}
    rows = np.array([pixels.rows[item.digest] for item in items])
    columns: dict[str, Any] = {
        "row": rows,
        "shape": pixels.shapes[rows],
        "domain": np.array([domains[item.domain] for item in items]),
        "label": np.array([labels[item.label] for item in items]),
        "split": np.array([item.split for item in items], dtype="S"),
        "checksum": pixels.checksums[rows],
        "path": np.array([item.path.encode(errors="surrogateescape") for item in items]),
        "digest": np.array([item.digest for item in items], dtype="S"),
    }
    if spec.natural_clients:
        columns["client_name"], columns["client"] = np.unique([i.client for i in items], return_inverse=True)
    content = io.BytesIO()
    np.savez(content, **columns)
    name = json_digest([hashlib.sha256(column).hexdigest() for column in columns.values()])
    table = cache / "tables" / f"{name[:24]}.npz"
    write_atomically(table, content.getvalue())
    return DataFiles(table=table, pixels=pixels.file, side=side, cropped=pixels.cropped)
