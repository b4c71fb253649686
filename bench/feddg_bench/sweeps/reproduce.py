"""From suites to sweeps."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from feddg_bench.analysis.recipes import same_value
from feddg_bench.analysis.selection import Rule
from feddg_bench.config.layers import load_layers, overlay
from feddg_bench.config.request import Request, Resources
from feddg_bench.config.settings import as_stored
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.roles import choose_roles
from feddg_bench.data.sources import data_folder, list_images
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites import AnySuite, Block, Suite, as_blocks
from feddg_bench.reporting.suites.custom import CustomSuite
from feddg_bench.sweeps.plan import Sweep, check_count, choose_preset, plan, worker_device
from feddg_bench.sweeps.rows import resolve_recipes, training_key
from feddg_bench.sweeps.searching import PlannedSearch, plan_search
from feddg_bench.system.files import json_digest


def plan_suites(suites: Sequence[AnySuite], requests: Sequence[Request], resources: Resources) -> list[Sweep]:
    """Plan a sweep for each data set and block."""
    return [
        plan(each, resources) for each in _block_requests(list(map(as_blocks, suites)), requests, resources)
    ]


def plan_tuned_suite(
    suite: CustomSuite, requests: Sequence[Request], resources: Resources, rule: Rule
) -> list[PlannedSearch]:
    """Plan a search for each data set and block."""
    trials, space = suite.trials or 1, Path(suite.beside(suite.space)) if suite.space else None
    by_block = _block_requests([as_blocks(suite)], requests, resources, trials)
    return [plan_search(request, resources, trials, space, rule) for request in by_block]


def _block_requests(
    suites: Sequence[Suite], requests: Sequence[Request], resources: Resources, trials: int = 1
) -> list[Request]:
    """Make a request for each data set and block, once all of their trainings have been counted."""
    if not requests:
        raise InputError("Name a data set, as in --dataset pacs,officehome.")
    given = [requests[0].settings, *(block.settings for suite in suites for block in suite.blocks)]
    has_split = any(settings.get("fixed_split") for settings in given)
    listings = [
        list_images(each.dataset, each.data, cache_folder(each.cache), has_split) for each in requests
    ]
    for suite in suites:
        folders = [Path.cwd(), Path(suite.source).parent, data_folder(requests[0].data)]
        nearby = [path.stem for folder in folders for path in folder.glob("*")]
        suite.check_datasets([*(listing.name for listing in listings), *nearby])

    by_block, trainings = [], 0
    for request, listing in zip(requests, listings, strict=True):
        preset, _ = choose_preset(request, worker_device(resources))
        own = [_block_request(request, preset, s, block, listing.name) for s in suites for block in s.blocks]
        federations: dict[object, int] = {}
        for each in own:
            settings = load_layers(preset, None, each.settings).settings()
            fixed = settings.sources or settings.fixed_split
            count = 1 if fixed else len(choose_roles(listing, settings, request.targets)[1])
            federations |= dict.fromkeys(_trained_recipes(each, preset), count)
        trainings += sum(federations.values()) * len(request.seeds)
        by_block += own
    check_count(trainings * trials)
    return by_block


def _block_request(request: Request, preset: str, suite: Suite, block: Block, dataset: str) -> Request:
    """Lay the user's settings over a block's defaults, and the block's own settings over both."""
    changes, fixed = load_layers(preset, request.config, request.settings).changes, block.settings
    if clashes := [
        key for key in sorted(fixed.keys() & changes.keys()) if not _agree(fixed[key], changes[key])
    ]:
        raise InputError(
            f"{suite.name} sets {clashes[0]} itself. To change that, copy the suite and edit it."
        )
    settings = overlay(block.presets.get(preset, {}), changes) | fixed
    recipes = [recipe for item in block.methods for recipe in suite.recipes(item, dataset)]
    return dataclasses.replace(request, recipes=recipes, config=None, settings=settings)


def _agree(fixed: object, given: object) -> bool:
    """A part's setting from a flag is still text here, and one from the suite is not."""
    return fixed == given or same_value(fixed, given)


def _trained_recipes(request: Request, preset: str) -> set[object]:
    """A key for each recipe that a request trains. Two blocks that share a training give one key."""
    layers = load_layers(preset, None, request.settings)
    shared = json_digest(as_stored(layers.settings()))
    return {(shared, training_key(recipe)) for recipe in resolve_recipes(request, layers)}
