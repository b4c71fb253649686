"""Intervals for paired gains, the verdicts that follow from them, and the seeds that a margin needs.

`comparisons` is the size of a gain's family. Bonferroni's correction widens each interval, so that all of the
family hold together with a chance of 95%. SciPy loads only when an interval is made.
"""

import bisect
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
NEGLIGIBLE = 1e-9
"""A difference in accuracy below this comes from rounding."""

Interval = tuple[float, float]
Verdict = Literal["better", "worse", "equivalent", "undecided"]


@dataclass(frozen=True)
class Estimate:
    """A mean with its standard error. That is 0 where the values say nothing of their noise."""

    mean: float
    error: float = 0
    degrees_of_freedom: float = 0

    def interval(self, comparisons: int = 1) -> Interval | None:
        if self.error < NEGLIGIBLE:
            return None
        reach = _critical(self.degrees_of_freedom, comparisons) * self.error
        return self.mean - reach, self.mean + reach


def over_seeds(values: ArrayLike) -> Estimate:
    """Estimate the mean of one value for each seed, by Student's t."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return Estimate(float(values.mean()))
    return Estimate(float(values.mean()), float(values.std(ddof=1)) / len(values) ** 0.5, len(values) - 1)


def over_domains(gains: ArrayLike) -> Estimate:
    """Estimate the mean of a table of seeds × domains, in which both are crossed random effects.

    The variances are those of a two-way ANOVA, and the degrees of freedom Satterthwaite's.
    """
    gains = np.asarray(gains, float)
    (seeds, domains), mean = gains.shape, float(gains.mean())
    if min(seeds, domains) < 2:
        return Estimate(mean)
    by_seed, by_domain = gains.mean(1), gains.mean(0)
    residual = np.square(gains - by_seed[:, None] - by_domain + mean).sum() / ((seeds - 1) * (domains - 1))
    # The domains' spread holds the residual noise too. It can't show what a seed adds to all of them.
    of_domains = by_domain.var(ddof=1) / domains
    of_seeds = max(by_seed.var(ddof=1) - residual / domains, 0) / seeds
    if (variance := of_domains + of_seeds) < NEGLIGIBLE**2:
        return Estimate(mean)
    degrees_of_freedom = variance**2 / (of_domains**2 / (domains - 1) + of_seeds**2 / (seeds - 1))
    return Estimate(mean, float(variance**0.5), float(degrees_of_freedom))


def verdict(interval: Interval | None, margin: float) -> Verdict:
    if interval is None:
        return "undecided"
    low, high = interval
    if -margin <= low and high <= margin:
        return "equivalent"
    return "better" if low > 0 else "worse" if high < 0 else "undecided"


def smallest_gain(gain: Estimate, comparisons: int) -> float:
    """The smallest true gain whose interval over this many seeds would exclude 0 in four studies of five."""
    from scipy import special

    freedom = gain.degrees_of_freedom
    return gain.error * (_critical(freedom, comparisons) + float(special.stdtrit(freedom, POWER)))


def seeds_needed(gain: Estimate, margin: float, comparisons: int) -> int | None:
    """The seeds at which an interval is no wider than the margin, and so can't be undecided.

    The spread is taken at its upper 80% bound, as a few seeds often understate it. With fewer seeds than
    that, a second look would add false verdicts. None if it is more than `MOST_SEEDS`.
    """
    from scipy import special

    freedom = gain.degrees_of_freedom
    spread = gain.error * ((freedom + 1) * freedom / special.chdtri(freedom, POWER)) ** 0.5

    def is_enough(seeds: int) -> bool:
        return bool(2 * _critical(seeds - 1, comparisons) * spread / seeds**0.5 <= margin)

    needed = bisect.bisect_left(range(MOST_SEEDS + 1), True, lo=3, key=is_enough)
    return needed if needed <= MOST_SEEDS else None


def _critical(degrees_of_freedom: float, comparisons: int) -> float:
    from scipy import special

    return float(special.stdtrit(degrees_of_freedom, 1 - ALPHA / comparisons / 2))
