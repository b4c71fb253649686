"""Paired t-tests, their correction and their power. SciPy loads only when a test is made."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
NEGLIGIBLE = 1e-9
"""A difference in accuracy below this comes from rounding."""


@dataclass(frozen=True)
class Gain:
    """A mean of paired differences, with its interval and p-value if the pairs give any."""

    mean: float
    wins: int
    pairs: int
    sd: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None


def sample_sd(values: Sequence[float]) -> float | None:
    """The sample standard deviation, or None for a single value."""
    mean = fmean(values)
    return math.sqrt(sum((v - mean) ** 2 for v in values) / (len(values) - 1)) if len(values) > 1 else None


def paired_gain(differences: Sequence[float]) -> Gain:
    """Apply Student's t to paired differences.

    One pair, or pairs that all differ alike, say nothing of the noise, so they get no interval.
    """
    mean, sd, pairs = fmean(differences), sample_sd(differences), len(differences)
    wins = sum(1 for difference in differences if difference > NEGLIGIBLE)
    if sd is None or sd < NEGLIGIBLE:
        return Gain(mean, wins, pairs)
    from scipy import special

    error = sd / pairs**0.5
    reach = float(special.stdtrit(pairs - 1, 1 - ALPHA / 2)) * error
    p = float(2 * special.stdtr(pairs - 1, -abs(mean) / error))
    return Gain(mean, wins, pairs, sd, (mean - reach, mean + reach), p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values by Holm's method. statsmodels has it too, but is no dependency."""
    order = sorted(range(len(p_values)), key=p_values.__getitem__)
    rising = itertools.accumulate((p_values[i] * (len(order) - rank) for rank, i in enumerate(order)), max)
    return [min(p, 1.0) for _, p in sorted(zip(order, rising, strict=True))]


def seeds_needed(mean: float, sd: float, alpha: float = ALPHA) -> int | None:
    """The pairs that would give the test its power, if the gain and its spread stayed as observed."""
    from scipy import special

    def enough(pairs: int) -> bool:
        critical = special.stdtrit(pairs - 1, 1 - alpha / 2)
        miss = special.nctdtr(pairs - 1, abs(mean) / sd * pairs**0.5, critical)
        # SciPy gives NaN far out in the tail, where a miss has no real chance.
        return math.isnan(miss) or miss <= 1 - POWER

    needed = bisect.bisect_left(range(MOST_SEEDS + 1), True, lo=2, key=enough)
    return needed if needed <= MOST_SEEDS else None
