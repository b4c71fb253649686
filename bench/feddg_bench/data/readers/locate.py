"""Finding a named set's folder, in the many layouts that it comes in."""

from collections.abc import Iterator
from pathlib import Path

from feddg_bench.data.catalog import KnownSet
from feddg_bench.data.names import is_list_folder, key, subfolders
from feddg_bench.errors import InputError, first_few


def locate(known: KnownSet, start: Path) -> Path | None:
    """Return the folder, at or under `start`, that holds all of the set's domains."""
    for level in _places(known, start):
        whole = [folder for folder in level if not _absent_domains(known, folder)]
        if len({folder.resolve() for folder in whole}) > 1:
            raise InputError(
                f"There are several copies of {known.title}: {first_few(whole)}. Point --data at one."
            )
        if whole:
            return whole[0]
    return None


def locate_part(known: KnownSet, start: Path) -> Path | None:
    """Return a folder that holds some of the set's domains, or refuse it if the set needs them all."""
    for folder in (folder for level in _places(known, start) for folder in level):
        absent = _absent_domains(known, folder)
        present = len(known.domains) - len(absent)
        candidates = [child for child in subfolders(folder) if not is_list_folder(child.name)]
        if known.domains_optional and present >= 2 and 2 * present > len(candidates):
            return folder
        if present >= len(absent):
            raise InputError(
                f"'{folder}' looks like {known.title}, but has no folder for {first_few(absent)}. To use it"
                " as a set of your own, give its path as --dataset."
            )
    return None


def _places(known: KnownSet, start: Path) -> Iterator[list[Path]]:
    """Yield the folders where the set's domains could be, level by level."""
    names = known.folder_keys | {"images", "rawimages", "data"}
    level = [start]
    for _ in range(5):
        yield level
        level = [child for folder in level for child in subfolders(folder) if key(child.name) in names]


def _absent_domains(known: KnownSet, folder: Path) -> list[str]:
    return sorted(known.absent_from(child.name for child in subfolders(folder)))
