"""Where workers find a prepared data set."""

from pathlib import Path

from feddg_bench.store.documents import Frozen


class DataFiles(Frozen):
    table: Path
    """Each image's domain, label, split, source file, and row among the pixels."""
    pixels: Path | None
    """The decoded images. None when they are read from their own files."""
    side: int
    """Their width and height."""
    cropped: bool = False
    """Whether they are the images' central squares."""


class FeatureFiles(Frozen):
    """Where workers find the features that a frozen backbone gives for those images."""

    folder: Path | None
    """None stands for made-up features, on which a method is rehearsed or timed."""
    width: int
    backbone_sha256: str
