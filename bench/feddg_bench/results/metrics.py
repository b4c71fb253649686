"""The metrics, each read from counts by class. All give percent, and higher is better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from feddg_bench.errors import unknown
from feddg_bench.store.records import ClassCounts


class ClassScore(NamedTuple):
    """One class's results on a set of images that has some of it."""

    images: int
    recall: float
    precision: float | None
    """None if the class was never predicted."""
    f1: float


def by_class(counts: ClassCounts) -> Iterator[tuple[int, ClassScore]]:
    """Yield each class that occurs among the true labels, by its number. As in WILDS, no other counts."""
    for label, (images, predicted, correct) in enumerate(
        zip(counts.images, counts.predicted, counts.correct, strict=True)
    ):
        if images:
            precision = 100 * correct / predicted if predicted else None
            yield (
                label,
                ClassScore(images, 100 * correct / images, precision, 200 * correct / (images + predicted)),
            )


@dataclass(frozen=True)
class Metric:
    name: str
    words: str
    """Its name inside a sentence."""
    read: Callable[[ClassCounts], float]

    @property
    def title(self) -> str:
        return self.words[0].upper() + self.words[1:]

    @property
    def suffix(self) -> str:
        """What the names of files end in, so that one metric's tables never replace another's."""
        return "" if self is ACCURACY else f"-{self.name}"


ACCURACY = Metric("accuracy", "accuracy", lambda counts: 100 * sum(counts.correct) / sum(counts.images))
MACRO_F1 = Metric("macro-f1", "macro-F1", lambda counts: fmean(own.f1 for _, own in by_class(counts)))
BALANCED_ACCURACY = Metric(
    "balanced-accuracy", "balanced accuracy", lambda counts: fmean(own.recall for _, own in by_class(counts))
)
METRICS = {metric.name: metric for metric in (ACCURACY, MACRO_F1, BALANCED_ACCURACY)}


def metric_named(name: str) -> Metric:
    spelt = name.strip().lower().replace("_", "-")
    if spelt not in METRICS:
        raise unknown("metric", name, METRICS)
    return METRICS[spelt]
