"""The shipped leaderboard is whole and of today's code, and the docs' figures follow from it."""

import pytest
from scipy import stats

from feddg_bench.config.study import Resources, Study
from feddg_bench.reporting.suites import shipped
from feddg_bench.reporting.suites.files import load_suites, study_of
from feddg_bench.results.frames import runs_frame
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.plans import read_plans
from feddg_bench.study.plan import plan
from helpers import ROOT

(SUITE,) = load_suites("leaderboard")
STALE = "The bundle is stale. Run `make leaderboard`."


@pytest.fixture(scope="module")
def stored():
    (only,) = read_plans(*as_stores([shipped.BUNDLE])).plans
    return only


@pytest.fixture(scope="module")
def report():
    return shipped.report(SUITE, Study())


def recipes_and_draws(plan):
    """What a plan trains, whatever its data and backbone."""

    def recipe(row):
        settings = row.spec.settings.model_dump(exclude={"backbone", "weights", "pretrained", "copies"})
        parts = row.spec.method.id, row.spec.weighting.id, row.stage and row.stage.id
        return *parts, row.tuning.digest(), str(settings)

    recipes = list(map(recipe, plan.rows))
    return {
        (recipes[cell.row], cell.seed, cell.trial, str(sorted(cell.drawn.items()))) for cell in plan.cells
    }


def test_the_bundle_has_todays_parts_settings_and_draws(stored, tiny, monkeypatch):
    monkeypatch.setattr("feddg_bench.study.building.use_of_pixels", lambda *jobs: "")  # Only for speed.
    suite = SUITE.model_copy(update={"datasets": [str(tiny)]}).with_backbones(["small-cnn"])
    study = study_of([suite], Study(suite="leaderboard", targets="d", settings={"pretrained": False}))
    assert recipes_and_draws(plan(study, Resources(device="cpu")).plan) == recipes_and_draws(stored), STALE


def test_the_bundle_is_small_and_whole(report):
    assert shipped.BUNDLE.stat().st_size <= 5e6
    board = report.board
    assert len(board.entries) == len(SUITE.lines), STALE
    assert {entry.scores.shape for entry in board.entries} == {(5, 2 * (4 + 3))}, STALE


def test_the_committed_report_and_the_results_page_follow_from_it(report):
    folder, page = ROOT / "reports/leaderboard", (ROOT / "docs/results.md").read_text().splitlines()
    printed = report.printed("markdown")
    assert printed == (folder / "report.md").read_text(), "Run `make leaderboard-report`."
    assert {line for line in printed.splitlines() if "\\[" in line} <= set(page)


def test_the_readmes_figures_follow_from_it(report):
    runs, gains = runs_frame(report.results), report.gains_frame().set_index(["recipe", "over"])
    runs = runs.astype({"accuracy": float})
    by_seed = runs.groupby(["recipe", "seed"]).accuracy.mean()  # Each domain has one run on each backbone.
    means = by_seed.groupby("recipe").mean()
    beyond = [means[f"{base}+ga"] - means[f"{base}+uniform"] for base in ("fedavg", "fedprox", "fedsr")]
    readme = " ".join((ROOT / "README.md").read_text().replace("−", "-").split())
    assert f"{len(means)} tuned rows" in readme
    assert f"They add {means['fedavg+uniform'] - means['fedavg']:.1f} points to FedAvg" in readme
    assert "by {:+.1f}, {:+.1f} and {:+.1f}.".format(*beyond) in readme
    assert f"T3A adds {means['fedavg+t3a'] - means['fedavg']:.1f} points to FedAvg" in readme

    trained = runs[~runs.recipe.str.contains("t3a|pooled")]
    cells = trained.groupby(["recipe", "dataset", "backbone", "target"]).accuracy.mean().unstack("recipe")
    assert cells.rank(axis=1, ascending=False).mean().idxmin() == "fedavg+ga"
    for (recipe, over), gain in gains.iterrows():
        paired = stats.ttest_rel(by_seed[recipe], by_seed[over]).confidence_interval(1 - 0.05 / len(gains))
        assert (gain.low, gain.high) == pytest.approx(tuple(paired))
        assert (gain.verdict, gain.domain_verdict) == (
            "better" if "t3a" in recipe else "undecided",
            "undecided",
        )
