"""What every reader of data returns."""

from dataclasses import dataclass, field
from pathlib import Path

from feddg_bench.data.catalog import KnownSet

LAYOUT = "A folder's layout is <domain>/<class>/<image>."


@dataclass(slots=True)
class Item:
    """One image."""

    path: str
    domain: str
    label: str
    split: str | None = None
    """`train`, `val`, or `test` for an image that counts only when its domain is held out.

    A reader may also give `id_val` and `id_test`, which `list_images` resolves.
    """
    shown_as: str = ""
    """Where the user finds the image, if that isn't `path`."""
    name: str = ""
    """The file name that split lists use, if that isn't `path`'s."""
    digest: str = ""
    """The file's SHA-256, once `fill_digests` has read it."""
    client: str = ""

    def __str__(self) -> str:
        return self.shown_as or self.path


@dataclass
class Listing:
    """A data set's images, before any is opened."""

    name: str
    location: Path
    items: list[Item]
    known: KnownSet | None = None
    from_folders: bool = False
    split_origin: str = "given"
    """Where the items' splits come from, if they have any."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How the files were understood, where that isn't plain."""
    title: str = ""
    """Its name in captions, if that is neither a named set's nor `name`."""
    from_parquet: bool = False
    from_wilds: bool = False
    fixed_validation: list[str] = field(default_factory=list)
    """The domains on which a fixed split validates."""
    fixed_targets: list[str] = field(default_factory=list)
    """The domains on which a fixed split tests."""
    class_subset: bool = False

    @property
    def full_title(self) -> str:
        return self.title or (self.known.title if self.known else self.name)
