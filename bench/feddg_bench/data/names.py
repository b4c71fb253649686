"""When two spellings are one name, which names stand for splits, and which are litter."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from feddg_bench.errors import InputError

QUOTES = "\"'“”‘’"
_LITTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "lost+found"),
    *("@eadir", "#recycle", "$recycle.bin", "system volume information", "pax_global_header"),
}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "crossval", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
IN_DOMAIN_SPLITS = {"id_val": "val", "id_test": "test"}
"""WILDS's held-out parts of the source domains, with our names. Its `val` and `test` are other domains."""
_FILLER_WORDS = {"set", "split", "data", "dataset", "images", "imgs", "of"}
_SPLIT_WORD = re.compile(f"({'|'.join(SPLITS)})(?:{'|'.join(_FILLER_WORDS)})?")
_NUMBERED_SPLIT = re.compile(rf"({'|'.join(SPLITS)})\d+", re.IGNORECASE)


def folded(name: str) -> str:
    """Return a name in lower case, with its accents composed in one way."""
    return unicodedata.normalize("NFC", name).casefold()


def key(name: str) -> str:
    """Return what a name's spellings have in common.

    `Real World`, `Real_World` and `realworld` have one key. `1-1`, `11` and `-11` have three.
    """
    spaced = re.sub(r"[\s_]+", " ", folded(name)).strip()
    return re.sub(r"(?<=[^\W\d])[ -]+(?=\w)|(?<=\w)[ -]+(?=[^\W\d])", "", spaced) or name


def split_named(name: str) -> str | None:
    """Return the split that a name such as `Validation`, `test_set` or `train2017` stands for."""
    match = _SPLIT_WORD.fullmatch(key(name).rstrip("0123456789 "))
    return SPLITS[match[1]] if match else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that stands for one.

    Longer names count if they differ in their split alone, as `seg_train` and `seg_test` do.
    """
    found: dict[str, str] = {}
    by_other_words: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = [word for word in re.findall(r"[^\W\d_]+", folded(name)) if word not in _FILLER_WORDS]
        split_words = [word for word in words if word in SPLITS]
        if split := split_named(name):
            found[name] = split
        elif len(split_words) == 1:
            by_other_words[tuple(word for word in words if word not in SPLITS)][name] = SPLITS[split_words[0]]
    for other_words, alike in by_other_words.items():
        if not other_words or len(set(alike.values())) > 1:
            found |= alike
    return found


def words_of(name: str) -> list[str]:
    """Return the words and numbers of a name such as `site2_trainSet`, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def splits_of_one_domain(names: Iterable[str]) -> list[str]:
    """Return names that differ in a split alone, as `photo_train`, `photo_test` and `photo` do, if any.

    Coloured MNIST's `train1`, `train2` and `test` differ in their numbers too.
    """
    by_rest: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
    for name in names:
        # In `photo_train2`, the number belongs to the split.
        words = words_of(name if split_named(name) else _NUMBERED_SPLIT.sub(r"\1 ", name))
        rest = [word for word in words if word not in _FILLER_WORDS and not split_named(word)]
        by_rest[key(" ".join(rest))][name] = next(filter(None, map(split_named, words)), None)
    return next((list(alike) for alike in by_rest.values() if len(set(alike.values())) > 1), [])


def is_list_folder(name: str) -> bool:
    """Tell whether a folder is named like one that holds split lists."""
    return bool(re.search("split|label|list|txt", name, re.IGNORECASE))


def is_litter(name: str) -> bool:
    """Tell whether a system or an archiver, and not a person, made this file."""
    lower = name.lower()
    return lower in _LITTER or lower.startswith((".", "~$", "paxheader")) or lower.endswith("zone.identifier")


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a folder by name, without its litter."""
    try:
        with os.scandir(folder) as found:
            return sorted(
                (entry for entry in found if not is_litter(entry.name)), key=lambda entry: entry.name
            )
    except OSError as error:
        raise InputError(f"Can't list '{folder}': {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    """List a folder's folders by name, without litter."""
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]
