"""The columns of an ablation, which say what each row has on. They are read from the runs' own settings."""

from collections.abc import Mapping, Sequence

from feddg_bench.config.layers import normal_key
from feddg_bench.config.recipe import DEFAULT_METHOD, DEFAULT_WEIGHTING, part_name
from feddg_bench.config.values import as_text
from feddg_bench.errors import InputError, unknown
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.suite import Suite, is_shared_setting
from feddg_bench.reporting.tables.table import TICK, Cell
from feddg_bench.results.rows import Row
from feddg_bench.store.identity import marks


def tick_columns(suite: Suite, panels: Sequence[Panel]) -> dict[str, list[Cell]]:
    """Each tick column's heading, with a cell for each of the suite's rows."""
    rows = {place: row for panel in reversed(panels) for place, row in panel.rows.items()}
    ticks = suite.ticks or (_differences(rows) if suite.layout == "ablation" else {})
    columns = {}
    for heading, name in ticks.items():
        values = {
            place: _value(row, name, f"{suite.source}: at ticks.{heading}") for place, row in rows.items()
        }
        # One tick for two values would hide what tells their rows apart.
        several = len({as_text(value) for value in values.values() if value}) > 1
        texts = {at: (as_text(value) if several else TICK) if value else "" for at, value in values.items()}
        columns[heading] = [
            Cell(texts.get(at, "?" if line.recipe else "–")) for at, line in enumerate(suite.rows)
        ]
    return columns


def _value(row: Row, name: str, where: str) -> object:
    """A setting's value in a row, or whether the row has a part."""
    settings, setting = row.settings, normal_key(name)
    parts = {each: part for part in row.parts for each in (part.name, *part.aliases)}
    if "." not in setting:
        return settings[setting] if is_shared_setting(name) else part_name(name) in parts
    if (part := parts.get(setting.rpartition(".")[0])) and setting not in settings:
        raise InputError(f"{where}: {unknown('setting', name, (f'{part.name}.{k}' for k in part.settings))}")
    return settings.get(setting)


def _differences(rows: Mapping[int, Row]) -> dict[str, str]:
    """The parts that only some rows have, and the settings that differ among the rows that have them."""
    ordered, ticks = [rows[place] for place in sorted(rows)], {}
    for part in (part for row in ordered for part in row.parts):
        everywhere = all(part.name in (own.name for own in row.parts) for row in ordered)
        if not everywhere and part.name not in (DEFAULT_METHOD, DEFAULT_WEIGHTING):
            ticks[part.title + marks([part])] = part.name
    settings = [row.settings for row in ordered]
    for name in dict.fromkeys(name for own in settings for name in own if name != "track_target"):
        if len({as_text(own[name]) for own in settings if name in own}) > 1:
            ticks[name] = name
    return ticks
