"""Statistics over seeds and their intervals, with the bootstrap as matrix products.

The mean, the median and the interquartile mean all average a middle part of the sorted sample.
A resample says only how often each *rank* is drawn, so one matrix of shares [resamples, seeds]
serves every setting, and all their resampled statistics are one product with the sorted values.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from tdl.core import checks

STATISTICS: dict[str, Callable[[int], int]] = {
    "mean": lambda n: 0,
    "median": lambda n: (n - 1) // 2,
    "iqm": lambda n: n // 4,
}
"""How many of n sorted values each statistic cuts from either end. The IQM is rliable's."""

BLOCK = 2**21
"""The most numbers in any one working array."""

check_statistic = checks.one_of(*STATISTICS)
check_confidence = checks.numbers("above 0 and below 1", lambda x: (x > 0) & (x < 1))


def estimate(values: np.ndarray, statistic: str) -> np.ndarray:
    """The statistic over the last axis. NaN is a missing value, and ±inf a diverged run."""
    flat = values.reshape(-1, values.shape[-1])
    result = np.full(len(flat), np.nan)
    for rows, x in _samples(flat):
        result[rows] = _average(x, _shares(np.ones((1, x.shape[1])), statistic))[:, 0]
    return result.reshape(values.shape[:-1])


def interval(
    values: np.ndarray, statistic: str, confidence: float, resamples: int, seed: int
) -> np.ndarray:
    """The estimate and the two ends of its interval, [3, settings], from [settings, seeds].

    The bootstrap's percentiles follow a skew, but with few seeds they lie too close together. So
    they are widened to the classical interval wherever that reaches further.
    """

    @functools.lru_cache(1)
    def shares(n: int, first: int) -> np.ndarray:
        size = min(max(BLOCK // n, 1), resamples - first)
        picks = np.random.default_rng([seed, first]).integers(n, size=(size, n))
        picks += n * np.arange(size)[:, None]
        counts = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
        return _shares(counts.astype(float), statistic)

    result = np.full((3, len(values)), np.nan)
    for rows, x in _samples(values, resamples):
        n = x.shape[1]
        result[0, rows] = _average(x, _shares(np.ones((1, n)), statistic))[:, 0]
        if n == 1:  # One run says nothing of the spread.
            result[1:, rows] = [[-np.inf], [np.inf]]
            continue
        starts = range(0, resamples, max(BLOCK // n, 1))
        spread = np.hstack([_average(x, shares(n, first)) for first in starts])
        ends = percentiles(spread, confidence), _classical(x, statistic, confidence)
        result[1:, rows] = widest(*ends)
    return result


def student(n: np.ndarray | int, confidence: float) -> np.ndarray:
    """How many standard errors an interval from n runs reaches to either side: t_{n−1}."""
    return special.stdtrit(n - 1, (1 + confidence) / 2)


def binomial(k: np.ndarray, n: np.ndarray | int, confidence: float) -> np.ndarray:
    """Clopper and Pearson's exact interval [2, ...] for a chance, from k successes in n trials."""
    tail = (1 - confidence) / 2
    low = np.where(k > 0, special.betaincinv(k, n - k + 1, tail), 0)
    return np.stack([low, np.where(k < n, special.betaincinv(k + 1, n - k, 1 - tail), 1)])


def percentiles(spread: np.ndarray, confidence: float) -> np.ndarray:
    """The ends [2, ...] of the central share of the last axis, which is sorted in place."""
    spread.sort(-1)
    # A rank, since interpolating next to inf gives NaN.
    cut = int((1 - confidence) / 2 * (spread.shape[-1] - 1))
    return np.stack([spread[..., cut], spread[..., -1 - cut]])


def widest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The least interval [2, ...] that holds both. An end that is NaN does not count."""
    return np.stack([np.fmin(a[0], b[0]), np.fmax(a[1], b[1])])


def _classical(x: np.ndarray, statistic: str, confidence: float) -> np.ndarray:
    """An interval [2, settings] from sorted rows, or NaN where infinite values leave none."""
    n, tail = x.shape[1], (1 - confidence) / 2
    # The j-th value lies above the true median with chance below[j] = P(Binomial(n, ½) ≤ j).
    below = special.bdtr(np.arange(n), n, 0.5)
    # With so few runs that even their range misses too often, only Student's t is wide enough.
    cut = STATISTICS[statistic](n) if below[0] <= tail else 0
    with np.errstate(invalid="ignore", over="ignore"):
        if statistic == "median" and cut:
            # The sign test's interval, between the two ranks whose chances are next to `tail`.
            j = np.flatnonzero(below <= tail)[-1]
            step = (tail - below[j]) / (below[j + 1] - below[j])
            return ((1 - step) * x[:, [j, -1 - j]] + step * x[:, [j + 1, -2 - j]]).T
        # Yuen's interval for a trimmed mean, from the winsorized values. Uncut, it is Student's.
        middle, kept = x[:, cut : n - cut], n - 2 * cut
        variance = x.clip(middle[:, :1], middle[:, -1:]).var(1) * n / (kept * (kept - 1))
        ends = middle.mean(1) + np.outer([-1, 1], student(kept, confidence) * np.sqrt(variance))
    # One exploding run would push both ends far out. The centre is hardly ever beyond all runs.
    return ends.clip(x[:, 0], x[:, -1]) if below[0] <= tail / 10 else ends


def _samples(values: np.ndarray, width: int = 1) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of rows with equally many values: their indices, and those values in rising order."""
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    for n in np.unique(counts[counts > 0]):
        rows, height = np.flatnonzero(counts == n), max(BLOCK // max(n, width), 1)
        for top in range(0, len(rows), height):
            block = rows[top : top + height]
            yield block, np.sort(values[block], 1)[:, :n].astype(float, copy=False)


def _shares(counts: np.ndarray, statistic: str) -> np.ndarray:
    """How much of each rank's count lies in the middle part that the statistic averages."""
    n = counts.shape[1]
    if not (cut := STATISTICS[statistic](n)):
        return counts
    upper = counts.cumsum(1)
    return np.maximum(np.minimum(upper, n - cut) - np.maximum(upper - counts, cut), 0)


def _average(x: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Weighted means, in which ±inf is ± one number larger than any other, so 0 · inf is 0."""
    infinite = np.isinf(x)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.where(infinite, 0, x) @ shares.T / shares.sum(1)
    if infinite.any():
        excess = np.where(infinite, np.sign(x), 0) @ shares.T
        mean = np.where(excess == 0, mean, np.copysign(np.inf, excess))
    return mean
