"""Reading `<domain>/<class>/<image>` trees."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from feddg_bench.data.catalog import KnownSet
from feddg_bench.data.images import has_image_extension
from feddg_bench.data.listing import LAYOUT, Item, Listing
from feddg_bench.data.names import SPLITS, entries, key, splits_among, subfolders
from feddg_bench.data.readers.masks import refuse_masks
from feddg_bench.data.readers.tree import MAX_DEPTH, Folder, scan
from feddg_bench.errors import InputError, first_few

_IMAGE_FOLDERS = ("images", "imgs", "rawimages", "jpegimages")
_WRAPPERS = (*_IMAGE_FOLDERS, "data", "dataset")
_UNIONS_OF_SPLITS = ("full", "all", "trainval")


def read_tree(root: Path, known: KnownSet | None = None) -> Listing:
    """List a folder's images. Levels that are wrappers or splits are never taken for domains or classes."""
    listing = Listing(root.name, root, [], known, from_folders=True)
    domains = [folder for folder in subfolders(root) if not known or known.domain(folder.name)]
    for folder in subfolders(root):
        if known and folder not in domains and _has_images(folder):
            listing.warnings.append(f"'{folder}' is left out: it is not a domain of {known.title}.")
    _TreeReader(listing).read(scan(root, only=domains))
    return listing


def _has_images(folder: Path, depth: int = MAX_DEPTH) -> bool:
    """Tell whether an image lies under a folder, without scanning further than the first."""
    if not depth or not os.access(folder, os.R_OK):
        return False
    for entry in entries(folder):
        if entry.is_dir(follow_symlinks=False):
            if _has_images(Path(entry.path), depth - 1):
                return True
        elif has_image_extension(entry.name):
            return True
    return False


class _TreeReader:
    """Decides what each level of a scanned tree stands for, and fills in a listing."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.ignored: list[str] = []
        self.imageless: list[Path] = []
        self.passed_over: defaultdict[str, list[Path]] = defaultdict(list)
        """The folders that are neither domains nor classes, by what they were read as."""
        self.class_names: set[str] = set()
        """The keys of folders that stand beside others somewhere, as classes do and wrappers don't."""

    def read(self, root: Folder) -> None:
        while len(root.children) == 1 and key(root.children[0].name) in (key(root.name), *_WRAPPERS):
            self.ignored += root.images
            root = root.children[0]  # Unpacking an archive often doubles its top folder.
            self.listing.location = root.path
        self.ignored += root.images
        refuse_masks(root)
        domains = _distinct(root.children, self.listing.known)
        # Coloured MNIST's train1, train2 and test are domains: a split would occur only once.
        splits = set(splits_among(domain.name for domain in domains).values())
        if domains and (len(splits) == len(domains) or all(key(d.name) in SPLITS for d in domains)):
            raise InputError(
                f"'{root.path}' starts with splits, not domains. Arrange it as"
                " <domain>/<split>/<class>/<image>."
            )
        forks = [folder for domain in domains for folder in domain.walk() if len(folder.children) > 1]
        self.class_names = {
            key(child.name) for fork in forks if not _split_folders(fork.children) for child in fork.children
        }
        for domain in domains:
            self._read_level(domain, domain.name, None)
        self._report(root)

    def _read_level(self, folder: Folder, domain: str, split: str | None) -> None:
        """Read a domain's folder, or one between it and its classes."""
        if loose := [path for path in folder.images if has_image_extension(path)]:
            raise InputError(f"'{loose[0]}' is in no class folder. {LAYOUT}")
        self.ignored += folder.images
        self.imageless += [child.path for child in folder.imageless]
        children = _distinct(folder.children, None)
        if splits := _split_folders(children):
            self.passed_over["splits"] += [child.path for child, _ in splits]
            for child, inner_split in splits:
                self._read_level(child, domain, inner_split)
        elif self._is_wrapper(children):
            self.passed_over["wrappers around the classes"].append(children[0].path)
            self._read_level(children[0], domain, split)
        else:
            _require_class_level(folder)
            for child in children:
                self._read_class(child, domain, child.name, split)

    def _is_wrapper(self, children: Sequence[Folder]) -> bool:
        """Tell whether these are one folder of folders, whose name is not a class anywhere else."""
        return len(children) == 1 and not children[0].images and key(children[0].name) not in self.class_names

    def _read_class(self, folder: Folder, domain: str, label: str, split: str | None) -> None:
        self.listing.items += [Item(path, domain, label, split) for path in folder.images]
        self.ignored += folder.other_files
        self.ignored += [
            path for child in folder.imageless for below in child.walk() for path in below.other_files
        ]
        splits = splits_among(child.name for child in folder.children)
        # One such name among others, like "valid" beside "forged", is no split.
        has_splits = len(splits) == len(folder.children) or len(set(splits.values())) > 1
        for child in folder.children:
            is_split = split is None and has_splits and child.name in splits
            if is_split:
                self.passed_over["splits"].append(child.path)
            self._read_class(child, domain, label, splits[child.name] if is_split else split)

    def _report(self, root: Folder) -> None:
        for folder in root.imageless:
            if self.listing.known or folder.imageless or not folder.other_files:
                self.listing.warnings.append(f"'{folder.path}' is left out: it holds no images.")
        if self.imageless:
            self.listing.warnings.append(
                f"{len(self.imageless)} folder(s) hold no images: {first_few(self.imageless, 3)}."
            )
        if self.ignored:
            self.listing.warnings.append(
                f"{len(self.ignored)} file(s) are left out, as not images of a class:"
                f" {first_few(self.ignored, 3)}."
            )
        for role, paths in self.passed_over.items():
            shown = first_few([path.relative_to(root.path) for path in paths], 4)
            self.listing.notes.append(f"These folders are read as {role}: {shown}.")


def _require_class_level(folder: Folder) -> None:
    """Refuse folders that would be the classes, but look like a level above them."""
    names = [child.name for child in folder.children]
    nested = [child for child in folder.children if not child.images]
    splits = splits_among(child.name for child in nested)
    beside_images = len(names) > 1 and any(key(name) in _IMAGE_FOLDERS for name in names)
    if len(set(splits.values())) > 1 or beside_images:
        raise InputError(
            f"'{folder.path}' has the folders {first_few(names)}, which are neither all splits nor all"
            f" classes. Move away those that aren't part of the set. {LAYOUT}"
        )
    # A split's or a wrapper's name, or much the same folders in most, may hide the real classes.
    suspects = [child for child in nested if child.name in splits or key(child.name) in _WRAPPERS]
    parents = [child for child in folder.children if child.children]
    holders = Counter(key(name) for child in parents for name in _names_below(child))
    if 2 * len(parents) > len(names) and 2 * sum(count > 1 for count in holders.values()) > len(holders):
        suspects = parents
    for suspect in suspects:
        if len(below := sorted(_names_below(suspect))) > 1:
            raise InputError(
                f"In '{folder.path}', the classes could be {first_few(names)}, or the folders in"
                f" {suspect.name}: {first_few(below)}. {LAYOUT} If the first are the domains, give"
                f" '{folder.path}' as the data set. Otherwise remove a level, or list the images in a"
                " manifest."
            )


def _names_below(folder: Folder) -> set[str]:
    """Return the names of the first folders under this one that are neither splits nor a lone wrapper."""
    names = {child.name for child in folder.children}
    if len(splits_among(names)) == len(names) or (len(names) == 1 and folder.children[0].children):
        return {name for child in folder.children for name in _names_below(child)}
    return names


def _split_folders(children: Sequence[Folder]) -> list[tuple[Folder, str]]:
    """Return each folder with its split, provided that all are splits."""
    splits = splits_among(child.name for child in children)
    unions = [child for child in children if key(child.name) in _UNIONS_OF_SPLITS]
    if any(child.name not in splits and child not in unions for child in children):
        return []
    if len(set(splits.values())) < 2 and not any(child.children for child in children):
        return []  # A domain may have only the class "train", or test1 and test2.
    # Dassl's and JigenDG's `full` repeats train and crossval.
    kept = [child for child in children if child not in unions or "train" not in splits.values()]
    return [(child, splits.get(child.name, "train")) for child in kept]


def _distinct(folders: list[Folder], known: KnownSet | None) -> list[Folder]:
    """Return the folders, provided that no two spell one name."""
    seen: dict[object, Folder] = {}
    for folder in folders:
        first = seen.setdefault((known and known.domain(folder.name)) or key(folder.name), folder)
        if first is not folder:
            raise InputError(
                f"'{first.path}' and '{folder.path}' spell the same name. Merge them, or rename one."
            )
    return folders
