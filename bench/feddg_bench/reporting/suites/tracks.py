"""A leaderboard's tracks: each data set and backbone that has runs under its protocol."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from feddg_bench.config.settings import table_settings
from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites.matching import Matcher
from feddg_bench.reporting.suites.panels import has_budget
from feddg_bench.reporting.suites.suite import Suite, dataset_key
from feddg_bench.results.filters import ambiguity
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import has_setting
from feddg_bench.system.files import json_digest

_FREE_SETTINGS = ("backbone", "weights", "copies")


class Track(NamedTuple):
    backbone: str
    """The suite's name for it."""
    results: Results
    """All rows under the protocol, also those that the suite doesn't list."""
    lines: dict[int, Row]
    """The suite's own rows, by their places."""


def find_tracks(suite: Suite, results: Results) -> list[Track]:
    """Find the tables that have the suite's baseline under its settings and budget, in the suite's order."""
    tracks = []
    for table in results.tables:
        found = Matcher(suite, table.data.name).match([row for row in table.rows if has_budget(row, suite)])
        if suite.baseline_place in found:
            lines = {at: replace(row, given_title=suite.lines[at].given_title) for at, row in found.items()}
            rows = {lines[at]: row for at, row in found.items()}
            rows |= {row: row for row in table.rows if row not in found.values()}
            tracks.append(Track(_backbone_name(suite, table.rows[0]), table.only(rows), lines))
    if not tracks:
        raise InputError(f"No chosen run is of {suite.baseline} under the protocol of {suite.name}.")
    _require_one_protocol(suite, tracks)

    datasets, backbones = list(map(dataset_key, suite.datasets)), list(suite.backbones)

    def order(track: Track) -> tuple[int, str, int]:
        name = key(track.results.data.name)
        return [*datasets, name].index(name), name, [*backbones, track.backbone].index(track.backbone)

    return sorted(tracks, key=order)


def _backbone_name(suite: Suite, row: Row) -> str:
    names = (name for name, backbone in suite.backbones.items() if has_setting(row, "backbone", backbone))
    return next(names, row.spec.settings.backbone)


def _require_one_protocol(suite: Suite, tracks: list[Track]) -> None:
    """Refuse tracks that differ in more than data and backbone, and two tracks or copies of one name."""
    protocols, namesakes = {}, defaultdict(list)
    copies: dict[str, dict[str, Row]] = defaultdict(dict)
    for track in tracks:
        row = track.results.rows[0]
        shared = {k: v for k, v in table_settings(row.spec.settings).items() if k not in _FREE_SETTINGS}
        protocols[json_digest(shared)] = row
        namesakes[row.spec.data.title, track.backbone].append(row)
        copies[row.spec.data.title][row.spec.data.fingerprint] = row
    for rivals in [protocols.values(), *namesakes.values(), *(own.values() for own in copies.values())]:
        if len(rivals) > 1:
            raise ambiguity(f"Runs under several protocols fit {suite.name}.", list(rivals))
