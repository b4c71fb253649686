"""What a stored model says of each image, and the measures that follow from that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from feddg_bench.results.rows import Row

COLUMNS = ["run", "path", "domain", "role", "label", "predicted", "confidence"]
BINS = 15


@dataclass(frozen=True, eq=False)
class Inspected:
    """One run's model on its source validation images and its targets."""

    row: Row
    run: str
    """The training's id, and after a plus sign any stage."""
    seed: int
    images: pd.DataFrame
    """A line for each image, with `COLUMNS`, its `client` if it has one, and its `file` on this machine."""
    logits: np.ndarray
    features: np.ndarray | None
    """The head's input. None after a stage, which gives only logits."""
    flatness: pd.DataFrame | None
    """The `rise` in the training loss for each `direction` and `radius`."""

    def is_of(self, target: str) -> pd.Series:
        return (self.images.role == "target") & (self.images.domain == target)


def predictions_frame(inspected: Sequence[Inspected]) -> pd.DataFrame:
    return pd.concat([each.images[COLUMNS] for each in inspected], ignore_index=True)


def accuracy(images: pd.DataFrame) -> float:
    return float(100 * (images.label == images.predicted).mean())


def reliability(images: pd.DataFrame) -> pd.DataFrame:
    """The images, mean confidence and accuracy in each of `BINS` equal bins of confidence that has any."""
    bins = np.clip(np.ceil(images.confidence * BINS), 1, BINS).rename("bin")
    scored = images.assign(
        accuracy=100.0 * (images.label == images.predicted), confidence=100 * images.confidence
    )
    by_bin = scored.groupby(bins.astype(int))
    return by_bin.agg(
        images=("label", "size"), confidence=("confidence", "mean"), accuracy=("accuracy", "mean")
    )


def calibration_error(images: pd.DataFrame) -> float:
    """The expected calibration error of Naeini et al. (AAAI 2015), in points."""
    bins = reliability(images)
    return float(np.average((bins.accuracy - bins.confidence).abs(), weights=bins.images))
