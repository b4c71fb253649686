import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from feddg_bench.results.statistics import holm, paired_gain, seeds_needed


@given(st.lists(st.integers(-900, 900), min_size=2, max_size=30).filter(lambda values: len(set(values)) > 1))
def test_gains_match_scipys_t_test(hundredths):
    values = np.array(hundredths) / 100
    gain, test = paired_gain(values), stats.ttest_rel(values, 0 * values)
    assert (gain.p, *gain.interval) == pytest.approx((test.pvalue, *test.confidence_interval()))
    assert gain.wins == sum(value > 0 for value in hundredths)


def test_pairs_that_do_not_vary_claim_no_certainty():
    assert paired_gain([0.5, 0.5, 0.5]).interval is None and paired_gain([2.0]).p is None


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_cover_at_their_stated_rate(seeds):
    random = np.random.default_rng(0)
    luck = random.normal(80, 3, (4000, seeds))
    base, improved = luck + random.normal(0, 1, luck.shape), luck + random.normal(1, 1, luck.shape)
    intervals = np.array([paired_gain(differences).interval for differences in improved - base])
    assert ((intervals[:, 0] < 1) & (intervals[:, 1] > 1)).mean() == pytest.approx(0.95, abs=0.012)


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([]) == []


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_rejects_as_the_step_down_procedure_does(p_values):
    rejected = 0
    while rejected < len(p_values) and sorted(p_values)[rejected] * (len(p_values) - rejected) < 0.05:
        rejected += 1
    assert sum(p < 0.05 for p in holm(p_values)) == rejected


def test_the_seeds_needed_give_the_stated_power():
    needed = seeds_needed(0.5, 1.0)
    samples = np.random.default_rng(0).normal(0.5, 1, (4000, needed))
    assert (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.03)
    assert seeds_needed(0, 1) is None and seeds_needed(500, 1) == 2
