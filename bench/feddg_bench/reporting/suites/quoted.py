"""The figures that a suite quotes from other papers."""

import logging
from collections.abc import Collection
from statistics import fmean

from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.suite import AVERAGE, dataset_key
from feddg_bench.reporting.tables.table import Cell
from feddg_bench.results.statistics import NEGLIGIBLE

log = logging.getLogger(__name__)

QUOTED = "§"


def quoted_by_place(panel: Panel, place: int) -> dict[int | None, float]:
    """A quoted row's figures by their domains' places, with its average under None."""
    suite, names = panel.suite, (dataset_key(panel.dataset), key(panel.name))
    name = next((each for each in names if each in suite.rows[place].figures), "")
    average = suite.rows[place].figures.get(name, {}).get(AVERAGE)
    try:
        figures = suite.quoted_figures(place, name, panel.domains) if panel.domains else {}
    except InputError as error:
        raise InputError(f"{suite.source}: {error}") from None
    possible = panel.results.spec.possible_targets if panel.results else panel.domains
    if average is not None and len(figures) == len(possible) > 0 and not _is_mean(average, figures.values()):
        log.warning(
            f"{suite.source}: at rows.{place}.quoted.{name}: the average {average:g} doesn't fit its cells,"
            f" whose mean is {fmean(figures.values()):.2f}. It is shown as you gave it."
        )
    found: dict[int | None, float] = dict(figures.items())
    # A paper's average covers every target, so it can't stand beside ours over fewer.
    if average is not None and len(panel.targets) == len(possible):
        found[None] = average
    elif figures and figures.keys() >= set(panel.targets):
        found[None] = fmean(figures[target] for target in panel.targets)
    return found


def _is_mean(average: float, figures: Collection[float]) -> bool:
    """Whether the rounding of the cells and of the average can explain the gap between them."""
    own, *others = (len(f"{each:.6f}".rstrip("0").partition(".")[2]) for each in (average, *figures))
    # TOML drops a figure's final zeros, so 86.0 is taken to have a decimal if the cells have any.
    steps = 10 ** -max(own, min(1, max(others))) + 10 ** -max(others)
    return abs(average - fmean(figures)) <= steps / 2 + NEGLIGIBLE


def quoted_cell(figure: float | None, decimals: int) -> Cell:
    """Round a tie up, as a reader who checks the figure against its source does."""
    return Cell("–" if figure is None else f"{figure + NEGLIGIBLE:.{decimals}f}")
