"""When two spellings are one name, and which names are litter."""

import os
import re
import unicodedata
from pathlib import Path

from feddg_bench.errors import InputError

_LITTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "lost+found"),
    *("@eadir", "#recycle", "$recycle.bin", "system volume information", "pax_global_header"),
}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "crossval", "dev"), "val"
)


def folded(name: str) -> str:
    """Blind to letter case, and to how a system composes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def key(name: str) -> str:
    """`Real World`, `Real_World` and `realworld` have one key. `1-1`, `11` and `-11` have three."""
    spaced = re.sub(r"[\s_]+", " ", folded(name)).strip()
    return re.sub(r"(?<=[^\W\d])[ -]+(?=\w)|(?<=\w)[ -]+(?=[^\W\d])", "", spaced) or name


def is_litter(name: str) -> bool:
    lower = name.lower()
    return lower in _LITTER or lower.startswith((".", "~$", "paxheader")) or lower.endswith("zone.identifier")


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted(
                (entry for entry in found if not is_litter(entry.name)), key=lambda entry: entry.name
            )
    except OSError as error:
        raise InputError(f"Can't list '{folder}': {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.is_dir()]
