"""Images that would be scored, and that have an exact copy among those trained on."""

from collections.abc import Iterable

import numpy as np

from feddg_bench.config.settings import Settings, tests_in_domain
from feddg_bench.data.splits import Split
from feddg_bench.data.table import ImageTable
from feddg_bench.errors import InputError, first_few
from feddg_bench.store.records import Copies


def has_copies(table: ImageTable, splits: Iterable[Split], settings: Settings) -> bool:
    """Tell whether any of these federations would score a copy, under any seed."""
    contents = table.columns["row"]
    if len(np.unique(contents)) == len(contents):
        return False
    if settings.val_share:  # Each seed then chooses other images to train on.
        return True
    return any(_count(table, split, settings, _are_copies(table, split)).total for split in splits)


def set_aside_copies(table: ImageTable, split: Split, settings: Settings) -> Copies:
    """Count a training's copies, and under `copies=skip` leave them out of what the table selects."""
    require_others_to_score(table, split, settings)
    are_copies = _are_copies(table, split)
    if settings.copies == "skip":
        table.leave_out(are_copies)
    return _count(table, split, settings, are_copies)


def require_others_to_score(table: ImageTable, split: Split, settings: Settings) -> None:
    """Refuse a federation in which skipping the copies leaves no image of a target, or none to validate."""
    if settings.copies == "score":
        return
    needed = {f"the target {name}": _mask(table, [at]) for name, at in split.targets.items()}
    needed[f"the validation split of {first_few(list(split.sources))}"] = _mask(
        table, split.sources.values(), "val"
    )
    needed["the validation domains"] = _mask(table, split.validation.values())
    are_copies = _are_copies(table, split)
    for name, images in needed.items():
        if images.any() and are_copies[images].all():
            raise InputError(
                f"Every image of {name} is an exact copy of one that is trained on, so none is left to score."
                " `bench data check` names the copies."
            )


def _are_copies(table: ImageTable, split: Split) -> np.ndarray:
    contents, trained = table.columns["row"], _mask(table, split.sources.values(), "train")
    return np.isin(contents, contents[trained]) & ~trained


def _count(table: ImageTable, split: Split, settings: Settings, are_copies: np.ndarray) -> Copies:
    def among(domains: Iterable[int], use: str | None = None) -> int:
        return int(are_copies[_mask(table, domains, use)].sum())

    return Copies(
        targets={name: among([at]) for name, at in split.targets.items()},
        validation=among(split.sources.values(), "val") + among(split.validation.values()),
        in_domain_test=among(split.sources.values(), "test") if tests_in_domain(settings) else 0,
    )


def _mask(table: ImageTable, domains: Iterable[int], use: str | None = None) -> np.ndarray:
    in_domains = np.isin(table.columns["domain"], list(domains))
    return in_domains & (table.columns["split"] == use.encode()) if use else in_domains
