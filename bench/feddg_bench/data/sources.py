"""From `--dataset` and `--data` to a list of images, under their usual names."""

import os
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from feddg_bench.data.catalog import KNOWN, KnownSet, recognise
from feddg_bench.data.findings import require_whole_domains
from feddg_bench.data.listing import LAYOUT, Listing
from feddg_bench.data.names import is_litter, key, subfolders
from feddg_bench.data.readers.digits import digits_folder
from feddg_bench.data.readers.folders import read_tree
from feddg_bench.data.readers.lists import apply_official_lists
from feddg_bench.data.readers.locate import locate, locate_part
from feddg_bench.data.readers.manifest import read_manifest
from feddg_bench.data.readers.unused_lists import warn_of_unused_lists
from feddg_bench.data.readers.wilds import METADATA, WILDS, find_wilds, locate_wilds, read_wilds
from feddg_bench.data.remotes import REMOTES
from feddg_bench.data.roles import apply_fixed_split, has_fixed_split, set_aside_fixed_split
from feddg_bench.data.subsets import keep_classes
from feddg_bench.errors import InputError, first_few, missing, unknown


def is_named(dataset: str) -> bool:
    """Tell whether `--dataset` is the name of a set, and not a path."""
    return key(dataset) in ("digits", *KNOWN, *WILDS)


def data_folder(chosen: Path | None) -> Path:
    """Return `--data`, or its default."""
    return Path(chosen or os.environ.get("FEDDG_BENCH_DATA") or "data").expanduser().absolute()


def list_images(
    dataset: str,
    data: Path | None,
    cache: Path,
    fixed_split: bool = False,
    classes: Sequence[str] = (),
    columns: Mapping[str, str] = {},
) -> Listing:
    """Find a data set and list its images, with their split if the set has one. No image is decoded."""
    if columns:
        path = None if is_named(dataset) else _find_path(dataset, data)
        if not (path and _is_manifest(path)):
            raise InputError(f"--columns is for a CSV or TSV manifest, and '{dataset}' is none.")
        listing = _read_manifest(path, data, columns)
    elif key(dataset) == "digits":
        if data:
            raise InputError("--data has no use with the embedded digits set. Name your set with --dataset.")
        listing = read_tree(digits_folder(cache))
        listing.name = "digits"
    elif key(dataset) in KNOWN:
        listing = _read_named(KNOWN[key(dataset)], dataset, data, cache)
    elif key(dataset) in WILDS:
        listing = _read_named_wilds(key(dataset), dataset, data)
    else:
        listing = _read_path(_find_path(dataset, data), data, cache)
    if not fixed_split and has_fixed_split(listing):
        set_aside_fixed_split(listing)

    known = listing.known or recognise({i.domain for i in listing.items}, {i.label for i in listing.items})
    _unify_spellings(listing, known)
    domains = sorted({item.domain for item in listing.items})
    if len(domains) < 2:
        only = f", '{domains[0]}'" if domains else ""
        raise InputError(
            f"'{listing.location}' has images in {len(domains)} domain(s){only}, and leaving one out takes"
            f" two. {'' if domains else _other_files(listing.location)}{LAYOUT}"
        )
    if not fixed_split:  # A fixed split states each domain's role.
        require_whole_domains(domains)
    if known and known.domains_optional:
        known = known.limited_to(domains)
    used_lists = _apply_known_set(listing, known) if known else []
    if listing.location.is_dir():
        warn_of_unused_lists(listing, used_lists)
    if classes:
        keep_classes(listing, classes)
    if fixed_split:
        apply_fixed_split(listing)
    return listing


def _other_files(location: Path) -> str:
    """Say what a folder without images holds, and what to do with that."""
    found = (path for path in location.rglob("*") if path.is_file() and not is_litter(path.name))
    if not (names := sorted(str(path.relative_to(location)) for path in islice(found, 1000))):
        return ""
    return (
        f"It holds {first_few(names)}. Give a manifest itself as the data set, unpack an archive, and convert"
        " arrays to image files. "
    )


def _apply_known_set(listing: Listing, known: KnownSet) -> list[Path]:
    """Give a listing the name and the split of a named set. Return the list files that were read."""
    listing.name, listing.known = known.name, known
    if listing.from_folders and any(item.split for item in listing.items):
        listing.notes.append(f"The split folders are pooled, because they are not {known.title}'s own split.")
        for item in listing.items:
            item.split = None
    named_by_lists = listing.from_folders or all(item.name and item.split != "val" for item in listing.items)
    used = apply_official_lists(listing, known) if named_by_lists else []
    splits = {item.split for item in listing.items}
    if known.lists and listing.from_parquet and not used and splits == {"train", "test"}:
        listing.warnings.append(
            f"{known.title} from Parquet validates on a seeded share of its train files, where its folders"
            " with their lists get the official split. The two give other results, and never share a table."
        )
    return used


def _search_starts(spelt: str, data: Path | None) -> list[Path]:
    """Return where to look for a named set: the data folder, and without `--data` also ./NAME."""
    return [data_folder(data)] if data else [data_folder(None), Path(spelt).absolute()]


def _read_named_wilds(name: str, spelt: str, data: Path | None) -> Listing:
    for start in _search_starts(spelt, data):
        if metadata := locate_wilds(name, start):
            return read_wilds(WILDS[name], metadata)
    folder = data_folder(data)
    raise InputError(
        f"{WILDS[name].title} is not in '{folder}'. Point --data at the folder with its {METADATA}."
    )


def _read_named(known: KnownSet, spelt: str, data: Path | None, cache: Path) -> Listing:
    for start in _search_starts(spelt, data):
        if start.is_dir() and (root := locate(known, start) or locate_part(known, start)):
            return read_tree(root, known)
    folder = data_folder(data)
    if folder.is_dir():
        namesakes = [child for child in subfolders(folder) if key(child.name) == known.name]
        for start in [folder, *namesakes]:
            listing = _read_parquet(start, cache)
            if listing and all(known.domain(item.domain) for item in listing.items):
                listing.known = known
                return listing
    problem = f"{known.title} is not in '{folder}'." if folder.exists() else missing("data folder", folder)
    if known.name not in REMOTES:
        raise InputError(f"{problem} Point --data at your copy.")
    command = f"bench data download {known.name}"
    if data:
        command += f" --data {shlex.quote(str(data))}"
    raise InputError(f"{problem} Point --data at your copy, or fetch it with: {command}")


def _find_path(dataset: str, data: Path | None) -> Path:
    typed = Path(dataset).expanduser()
    for path in (typed, data_folder(data) / typed):
        if dataset.strip() and path.exists():
            return Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would take a link's target's name.
    if len(typed.parts) > 1 or typed.suffix:
        raise missing("data set", typed)
    nearby = [
        child.name
        for folder in (Path.cwd(), data_folder(data))
        if folder.is_dir()
        for child in subfolders(folder)
    ]
    raise unknown("data set", dataset, dict.fromkeys(["digits", *KNOWN, *WILDS, *nearby]))


def _read_path(path: Path, data: Path | None, cache: Path) -> Listing:
    if wilds := find_wilds(path):
        return read_wilds(*wilds)
    if listing := _read_parquet(path, cache):
        return listing
    if path.is_file():
        if not _is_manifest(path):
            raise InputError(
                f"'{path}' is not a folder, a CSV or TSV manifest, or a Parquet file. Unpack or convert it."
            )
        return _read_manifest(path, data, {})
    known = next((k for k in KNOWN.values() if key(path.name) in k.folder_keys), None)
    if known and (root := locate(known, path)):
        return read_tree(root, known)
    listing = read_tree(path)
    if known:
        _warn_of_absent_domains(listing, known, path)
    return listing


def _is_manifest(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")


def _read_manifest(path: Path, data: Path | None, columns: Mapping[str, str]) -> Listing:
    lies_apart = data and not path.is_relative_to(data.absolute())
    return read_manifest(path, data.absolute() if data and lies_apart else path.parent, columns)


def _warn_of_absent_domains(listing: Listing, known: KnownSet, path: Path) -> None:
    """Say why a folder with a named set's name and some of its domains isn't read as that set."""
    absent = known.absent_from({item.domain for item in listing.items})
    if 0 < len(absent) < len(known.domains):
        warning = f"'{path}' lacks {known.title}'s {first_few(absent)}, so it is read as a set of your own."
        if known.domains_optional:
            as_named = shlex.join(["--dataset", known.name, "--data", str(path)])
            warning += f" For {known.title}'s own split, use {as_named}."
        listing.warnings.append(warning)


def _read_parquet(path: Path, cache: Path) -> Listing | None:
    from feddg_bench.data.readers.parquet import find_parquet, read_parquet

    files = find_parquet(path)
    return read_parquet(path, files, cache) if files else None


def _unify_spellings(listing: Listing, known: KnownSet | None) -> None:
    """Give each domain and class one spelling, which for a named set is the usual one."""
    for column in ("domain", "label", "client"):
        spellings = defaultdict(list)
        for name in sorted({getattr(item, column) for item in listing.items}):
            spellings[key(name)].append(name)
        usual = {
            name: _usual_spelling(column, names[0], known) for names in spellings.values() for name in names
        }
        if merged := [" = ".join(names) for names in spellings.values() if len(names) > 1]:
            listing.warnings.append(f"These spellings are read as one {column}: {first_few(merged)}.")
        for item in listing.items:
            setattr(item, column, usual[getattr(item, column)])


def _usual_spelling(column: str, name: str, known: KnownSet | None) -> str:
    if known and column == "domain" and (domain := known.domain(name)):
        return domain.name
    if known and column == "label":
        numbered = {str(number): label for number, label in enumerate(known.classes)}
        return (numbered | {label: label for label in known.classes}).get(key(name), name)
    return name.encode(errors="replace").decode()  # A folder's name need not be valid text.
