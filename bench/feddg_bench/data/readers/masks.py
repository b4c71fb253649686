"""Recognising a segmentation set's masks, which would otherwise be trained on as images."""

import os
import re
from collections.abc import Iterable
from itertools import product

from feddg_bench.data.names import key, words_of
from feddg_bench.data.readers.tree import Folder
from feddg_bench.errors import InputError

_MASK = "(?:mask|label|annotation|annot|anno|ann|segmentation|seg|ground[ _-]?truth|gt)s?"
_IMAGE = re.compile("(?:image|img|jpegimage|input|original|raw|rgb)s?")
_MASK_FILE = re.compile(rf"(.+?)[ _.-]{_MASK}(?:[ _-]?\d+)?", re.IGNORECASE)


def refuse_masks(root: Folder) -> None:
    """Refuse a tree that has masks beside its images, in folders of their own or as files."""
    for folder in root.walk():
        if pair := _mask_folder(folder) or _mask_file(folder):
            masks, images = pair
            raise InputError(
                f"In '{folder.path}', '{masks}' looks like the segmentation of '{images}'. Only"
                " classification is supported, as <domain>/<class>/<image>. Move the masks away, or rename"
                " them if they are no masks."
            )


def _mask_folder(folder: Folder) -> tuple[str, str] | None:
    """Return the names of a subfolder of masks, and of the one with their images."""
    masks = [child for child in folder.children if re.search(rf"\b{_MASK}\b", " ".join(words_of(child.name)))]
    others = [child for child in folder.children if child not in masks]
    for mask, other in product(masks, others):
        # `train_images` goes with `train_masks`, but `normal_images` is a class beside `with_mask`.
        own_words = set(words_of(other.name)) - set(words_of(mask.name))
        by_name = any(map(_IMAGE.fullmatch, words_of(other.name))) and all(map(_IMAGE.fullmatch, own_words))
        # Classes too may number their files alike: "mask" beside "nomask", or beside several others.
        could_pair = len(others) == 1 and not re.search("mask|label|annot|segment", key(other.name))
        if by_name or (could_pair and _subjects(mask) == _subjects(other)):
            return mask.name, other.name
    return None


def _mask_file(folder: Folder) -> tuple[str, str] | None:
    """Return the names of two files such as `7_mask.png` and `7.png`."""
    names = _names_by_stem(folder.images)
    for stem, name in names.items():
        if (match := _MASK_FILE.fullmatch(stem)) and match[1] in names:
            return name, names[match[1]]
    return None


def _subjects(folder: Folder) -> set[str]:
    """Return the names of all images under a folder, without an ending such as `_mask.png`."""
    stems = _names_by_stem(path for below in folder.walk() for path in below.images)
    return {match[1] if (match := _MASK_FILE.fullmatch(stem)) else stem for stem in stems}


def _names_by_stem(paths: Iterable[str]) -> dict[str, str]:
    names = (path.rpartition(os.sep)[2] for path in paths)  # Path() takes seconds for a large set.
    return {name.rsplit(".", 1)[0]: name for name in names}
