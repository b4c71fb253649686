"""The arithmetic of verdicts, against other libraries and in seeded simulations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from feddg_bench.reporting.tables.gains import interval_text
from feddg_bench.results.gains import Answer
from feddg_bench.results.statistics import (
    MOST_SEEDS,
    Estimate,
    over_domains,
    over_seeds,
    seeds_needed,
    smallest_gain,
    verdict,
)

STUDIES = 4000
# The SDs of domain, seed and residual that an ANOVA found on PACS at `probe`. The last has each target's own.
PILOT = {
    "fedprox+ga": (3.0, 0.8, 2.4),
    "fedavg+t3a": (8.7, 0, 2.8),
    "fedsr": (3.5, 1.5, 3.3),
    "fedavg+ga": (2.2, 0, np.array([7.7, 0.7, 0.9, 3.6])),
}


def simulated(sizes, seeds, count=STUDIES):
    """Tables of seeds × domains with no true gain, and each one's own mean over its domains."""
    random, (domain, seed, residual) = np.random.default_rng(0), sizes
    of_domains = random.normal(0, domain, (count, 1, 4))
    noise = random.normal(0, seed, (count, seeds, 1)) + residual * random.normal(size=(count, seeds, 4))
    return of_domains + noise, of_domains.mean((1, 2))


def covers(estimate, truth, comparisons=1):
    low, high = estimate.interval(comparisons)
    return low < truth < high


@given(
    st.lists(st.integers(-900, 900), min_size=2, max_size=30).filter(lambda values: len(set(values)) > 1),
    st.integers(1, 40),
)
def test_the_interval_over_seeds_is_scipys(hundredths, comparisons):
    values = np.array(hundredths) / 100
    expected = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / comparisons)
    assert over_seeds(values).interval(comparisons) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore")
def test_the_error_over_domains_is_a_mixed_models(seed):
    from statsmodels.formula.api import mixedlm

    random = np.random.default_rng(seed)
    gains = random.normal(0, 4, 6) + random.normal(0, 3, (8, 1)) + random.normal(1, 1, (8, 6))
    frame = pd.DataFrame(gains).stack().rename_axis(["seed", "domain"]).reset_index(name="gain")
    crossed = {"domain": "0 + C(domain)", "seed": "0 + C(seed)"}
    fit = mixedlm("gain ~ 1", frame.assign(one=1), groups="one", re_formula="0", vc_formula=crossed).fit()
    estimate = over_domains(gains)
    assert (estimate.mean, estimate.error) == pytest.approx(
        (fit.fe_params.iloc[0], fit.bse_fe.iloc[0]), rel=5e-3
    )


def test_the_degrees_of_freedom_are_lmertests():
    """The figures are those of `lmer(gain ~ 1 + (1|domain) + (1|seed))`, with lme4 1.1.31 and lmerTest."""
    gains = [
        [9.1, 1.4, -2.0, 3.3],
        [6.2, 0.1, -3.1, -0.4],
        [11.0, 2.9, 0.6, 2.8],
        [7.7, -0.8, -0.9, 1.1],
        [10.4, 3.5, -1.2, 4.6],
    ]
    estimate = over_domains(gains)
    assert (estimate.mean, estimate.error) == pytest.approx((2.815, 2.2666454), rel=1e-4)
    assert estimate.degrees_of_freedom == pytest.approx(3.5895055, rel=2e-3)


@pytest.mark.parametrize("gains", [[[2.0, 3.0]], [[2.0], [3.0]], [[0.5, 0.5], [0.5, 0.5]]])
def test_what_shows_no_noise_claims_no_certainty(gains):
    assert over_domains(gains).interval() is None
    assert over_seeds([0.5, 0.5, 0.5]).interval() is over_seeds([2.0]).interval() is None


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("sizes", PILOT.values(), ids=PILOT)
def test_both_intervals_cover_at_their_stated_rate(sizes, seeds):
    tables, on_these = simulated(sizes, seeds)
    here = [covers(over_seeds(table.mean(1)), truth) for table, truth in zip(tables, on_these, strict=True)]
    assert np.mean(here) == pytest.approx(0.95, abs=0.012)
    assert np.mean([covers(over_domains(table), 0) for table in tables]) == pytest.approx(0.95, abs=0.022)


def test_a_family_with_no_true_gain_has_a_false_verdict_in_one_study_of_twenty():
    tables, _ = simulated((0, 0.8, 2.4), seeds=5, count=6 * STUDIES)
    verdicts = np.array([verdict(over_seeds(table.mean(1)).interval(6), 1) for table in tables])
    assert np.isin(verdicts, ["better", "worse"]).reshape(-1, 6).any(1).mean() == pytest.approx(
        0.05, abs=0.012
    )


@pytest.mark.parametrize(("spread", "seeds"), [(1.1, 3), (1.45, 3), (2.1, 3), (2.1, 10)])
def test_following_the_advice_on_seeds_keeps_that_rate(spread, seeds):
    """The user stops at any verdict, and otherwise runs as many seeds as she is told, each time."""

    def last_verdict(gains, seeds):
        while (found := verdict((estimate := over_seeds(gains[:seeds])).interval(), 1)) == "undecided":
            if (needed := seeds_needed(estimate, 1, 1)) is None:
                break
            assert needed > seeds
            seeds = needed
        return found

    studies = np.random.default_rng(0).normal(0, spread, (STUDIES, MOST_SEEDS))
    verdicts = pd.Series([last_verdict(gains, seeds) for gains in studies])
    assert verdicts.isin(["better", "worse"]).mean() == pytest.approx(0.05, abs=0.015)
    assert verdicts.eq("equivalent").mean() > 0.88


def test_the_advice_does_not_depend_on_the_observed_gain():
    small, large = (over_seeds(np.array([-1.0, 0.2, 0.9, 0.4]) + shift) for shift in (0, 5))
    assert seeds_needed(small, 1, 3) == seeds_needed(large, 1, 3) > seeds_needed(small, 2, 3)
    assert smallest_gain(small, 3) == pytest.approx(smallest_gain(large, 3))


def test_the_smallest_gain_is_shown_in_four_studies_of_five():
    gain = smallest_gain(Estimate(0, 1 / 10**0.5, 9), 6)
    samples = np.random.default_rng(0).normal(gain, 1, (STUDIES, 10))
    assert (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05 / 6).mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((0.1, 1.1), "better"),
        ((-3, -0.1), "worse"),
        ((0.15, 0.22), "equivalent"),
        ((-1, 1), "equivalent"),
        ((-0.1, 1.1), "undecided"),
        (None, "undecided"),
    ],
)
def test_the_four_verdicts(interval, expected):
    assert verdict(interval, 1) == expected


@given(st.sampled_from([-1, 0, 1]), st.floats(-0.06, 0.06), st.floats(0.01, 3), st.integers(0, 2))
def test_a_printed_interval_gives_its_verdict(edge, beyond, reach, decimals):
    error = reach / stats.t.ppf(0.975, 9)
    for side in (-1, 1):
        answer = Answer(Estimate(edge + beyond + side * reach, error, 9), 1, 1)
        printed = tuple(map(float, interval_text(answer, decimals).strip("[]").split(",")))
        assert verdict(printed, 1) == answer.verdict
