"""The leaderboard's runs, which ship in the package as a bundle."""

from pathlib import Path

from feddg_bench.config.study import Study
from feddg_bench.data.names import key
from feddg_bench.reporting.leaderboard import Leaderboard
from feddg_bench.reporting.suites.files import LEADERBOARD, load_suites
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.results.filters import Filter
from feddg_bench.results.loading import load

BUNDLE = Path(__file__).with_name(f"{LEADERBOARD}.zip")


def has_all_of(suite: Suite) -> bool:
    """Tell whether the leaderboard has a command's data sets and backbones."""
    (shipped,) = load_suites(LEADERBOARD)
    has_data = set(map(key, suite.datasets)) <= set(map(key, shipped.datasets))
    return has_data and set(suite.backbones.values()) <= set(shipped.backbones.values())


def report(suite: Suite, study: Study) -> Leaderboard:
    """The leaderboard on a command's data sets and backbones."""
    results = load([BUNDLE])
    chosen = Filter(suite.datasets, where={"backbone": list(suite.backbones.values())})
    return Leaderboard(
        results.only(chosen.rows(results.rows).keys()), study.baseline, [suite], margin=study.margin
    )
