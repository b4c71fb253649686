"""Official split lists: lines of `<path> <label>`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feddg_bench.data.catalog import KNOWN, KnownSet
from feddg_bench.data.listing import Item, Listing
from feddg_bench.data.names import entries, folded, is_list_folder, key, subfolders
from feddg_bench.errors import InputError, first_few
from feddg_bench.system.text import read_text

MAX_LIST_LINE_LENGTH = 4096
# The path ends on no separator and nothing is given back, so the time is linear in a line's length.
_LINE = re.compile(
    r"""["']?+(?P<path>.*[^\s,;|"'])["']?+[\s,;|]++["']?+(?P<label>\d{1,9}+)(\.0)?["']?[,;]*+"""
)
_SUBSET_BELOW_SHARE = 0.9

Lists = dict[tuple[str, str], Path]
"""One folder's list files, by domain and split."""


class Line(NamedTuple):
    """One line of a list, which names an image by its class folder and its file name."""

    file: Path
    number: int
    folder: str
    name: str
    label: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


class _ListedSplit(NamedTuple):
    """What one folder's lists say of the images."""

    files: Lists
    splits: dict[str, str]
    """Each listed image's split, by its path."""
    absent: list[Item]
    """Stand-ins for the listed images that don't exist."""


def parse_list(path: Path) -> Iterator[Line]:
    """Yield a list's lines, without blank ones and comments."""
    for number, text in enumerate(read_text(path, max_line_length=MAX_LIST_LINE_LENGTH).split("\n"), 1):
        if text.strip() and not text.lstrip().startswith("#"):
            match = _LINE.fullmatch(text.strip())
            parts = [part for part in re.split(r"[/\\]", match["path"]) if part] if match else []
            if not match or len(parts) < 2:
                shown = text if len(text) <= 120 else text[:120] + "..."
                raise InputError(
                    f"{path}, line {number}: expected '<domain>/<class>/<file> <label>', not {shown!r}."
                )
            yield Line(path, number, parts[-2], parts[-1], int(match["label"]))


def apply_official_lists(listing: Listing, known: KnownSet) -> list[Path]:
    """Give the items their official split, if its lists are in or beside their folder. Return those lists."""
    lacking = []
    for base in search_bases(listing):
        whole = []
        for folder in list_folders(base):
            files, absent = _lists_in(folder, known)
            if files and not absent:
                whole.append(files)
            elif files and not _is_for_fewer_domains(files, known):
                lacking.append((folder, absent))
        if whole:
            # Lists that have every domain of the published set go before those made for a part of it.
            published = [files for files in whole if not _lists_in(_folder(files), KNOWN[known.name])[1]]
            readings = _without_subsets([_read_splits(files, listing.items) for files in published or whole])
            _apply(readings[0], listing)
            listing.split_origin = "official" if published else "listed"
            return [file for reading in readings for file in reading.files.values()]
    if lacking:
        folder, absent = lacking[0]
        raise InputError(
            f"'{folder}' has some of {known.title}'s split lists but lacks {first_few(absent)}. Add them, or"
            " move the others away to get a seeded split."
        )
    return []


def search_bases(listing: Listing) -> list[Path]:
    """Return the folders in which a set's lists, or their folder, may lie. The nearest comes first."""
    root, known = listing.location, listing.known
    bases = [root, root.parent]
    if known and key(root.parent.name) in known.folder_keys:
        bases.append(root.parent.parent)
    return bases


def list_folders(base: Path) -> list[Path]:
    """Return `base`, the folders in it that are named for lists, and a named set's folder in those."""
    try:
        named = [folder for folder in subfolders(base) if is_list_folder(folder.name)]
        inner = [child for folder in named for child in subfolders(folder) if key(child.name) in KNOWN]
    except InputError:
        return []  # A parent folder need not be readable.
    return [base, *named, *inner]


def _folder(files: Lists) -> Path:
    return next(iter(files.values())).parent


def _lists_in(folder: Path, known: KnownSet) -> tuple[Lists, list[str]]:
    """Return the set's lists that a folder has, and the names of the needed ones that it lacks."""
    present = {key(entry.name): Path(entry.path) for entry in entries(folder)}
    names = {
        (d.name, split): f"{d.name}_{ending}" for d in known.domains for split, ending in known.lists.items()
    }
    found = {which: present[key(name)] for which, name in names.items() if key(name) in present}
    return found, [name for which, name in names.items() if which not in found and which[1] != "all"]


def _is_for_fewer_domains(files: Lists, known: KnownSet) -> bool:
    """Tell whether these lists are whole for the domains that they have, as miniDomainNet's are."""
    return known.domains_optional and all((domain, s) in files for domain, _ in files for s in known.lists)


def _without_subsets(readings: Sequence[_ListedSplit]) -> list[_ListedSplit]:
    """Drop the lists that name only a subset of the images. Those that remain must agree."""
    most = max(len(reading.splits) for reading in readings)
    whole = [reading for reading in readings if len(reading.splits) >= _SUBSET_BELOW_SHARE * most]
    folders = [_folder(reading.files) for reading in whole]
    if not most:
        raise InputError(f"The split lists in '{folders[0]}' name none of the images. Mend or remove them.")
    if any(reading.splits != whole[0].splits for reading in whole):
        raise InputError(f"The split lists in {first_few(folders)} disagree. Keep one set.")
    return whole


def _apply(reading: _ListedSplit, listing: Listing) -> None:
    classes = {key(label) for label in {item.label for item in listing.items}}
    absent_classes = {label for label in {item.label for item in reading.absent} if key(label) not in classes}
    if absent_classes:
        listing.warnings.append(
            f"{len(absent_classes)} class(es) of the lists have no images here, and are left out:"
            f" {first_few(sorted(absent_classes))}."
        )
    if unlisted := [item for item in listing.items if item.path not in reading.splits]:
        listing.warnings.append(
            f"{len(unlisted)} image(s) are in no list, and left out: {first_few(unlisted, 3)}."
        )
    listing.items = [item for item in listing.items if item.path in reading.splits]
    for item in listing.items:
        item.split = reading.splits[item.path]
    listing.items += [item for item in reading.absent if item.label not in absent_classes]
    listing.notes.append(f"The split comes from the lists in '{_folder(reading.files)}'.")


def _file_name(item: Item) -> str:
    return item.name or Path(item.path).name


def _read_splits(files: Lists, items: Sequence[Item]) -> _ListedSplit:
    """Match the lists' lines with the images."""
    by_name = defaultdict(list)
    for item in items:
        by_name[item.domain, key(item.label), folded(_file_name(item))].append(item)
    lines = {which: list(parse_list(path)) for which, path in files.items()}
    _check_labels([line for listed in lines.values() for line in listed])

    first_seen: dict[str, tuple[str, Line]] = {}
    absent = []
    for (domain, split), listed in lines.items():
        if not listed:
            raise InputError(f"The list {files[domain, split]} is empty.")
        if split == "all":  # It repeats the others, and serves only to check the labels.
            continue
        for line in listed:
            matches = by_name[domain, key(line.folder), folded(line.name)]
            if len(matches) > 1:
                matches = [item for item in matches if _file_name(item) == line.name]
                if len(matches) != 1:
                    raise InputError(f"{line}: several images match {line.folder}/{line.name}.")
            if not matches:
                absent.append(
                    Item("", domain, line.folder, split, f"{domain}/{line.folder}/{line.name} ({line})")
                )
            elif (earlier := first_seen.setdefault(matches[0].path, (split, line)))[0] != split:
                raise InputError(f"{line}: {line.name} is in both train and validation (see {earlier[1]}).")
    return _ListedSplit(files, {path: split for path, (split, _) in first_seen.items()}, absent)


def _check_labels(lines: Sequence[Line]) -> None:
    """Refuse labels that disagree with the class folders. The numbers may start anywhere."""
    votes = Counter((key(line.folder), line.label) for line in lines)
    usual: dict[str, int] = {}
    owner: dict[int, str] = {}
    for (folder, label), _ in votes.most_common():
        usual.setdefault(folder, label)
        owner.setdefault(label, folder)
    for line in lines:
        folder = key(line.folder)
        if line.label != usual[folder] or owner[line.label] != folder:
            clash = f"other lines give {folder} the label {usual[folder]}"
            if owner[line.label] != folder:
                clash = f"that is the label of {owner[line.label]}"
            raise InputError(f"{line}: {line.folder}/{line.name} has the label {line.label}, but {clash}.")
