"""A bundle: a store's records and plans in one zip file, with the files of the study that made them."""

import atexit
import hashlib
import io
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import ClassVar

from feddg_bench.errors import InputError
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged, Frozen
from feddg_bench.system.files import HEX

MANIFEST = "bundle.json"
RUNS, SUITE, PLUGINS = "runs", "suite", "plugins"
DOCUMENTS = f"{RUNS}.jsonl"
"""Has a line for each file of the store. Records are much alike, so they compress far better together."""
MOST_BYTES, MOST_FILES = 2 * 10**9, 200_000

_LINE = re.compile(rf'{{"file": "((?:{HEX}{{16}}|plans)/[\w-]+\.json)", "document": (.*)}}'.encode())
_IS_PLAIN = re.compile(r"(?!.*(^|/)\.{0,2}(/|$))[^\\:\0]+")


class Bundle(Frozen):
    """What a bundle says of itself."""

    FORMAT: ClassVar[int] = 1

    files: dict[str, str]
    """The SHA-256 of each other file."""
    suite: str | None
    """A built-in suite's name, or that of the bundle's own file."""
    command: str
    versions: dict[str, list[str]]
    """Those of the libraries that the runs had."""


def as_lines(stored: Mapping[str, bytes]) -> bytes:
    """Join a store's documents, by their paths in it, in their order."""
    line = b'{"file": "%b", "document": %b}\n'
    return b"".join(line % (name.encode(), content.rstrip()) for name, content in stored.items())


def packed(
    files: Mapping[str, bytes], suite: str | None, command: str, versions: dict[str, list[str]]
) -> bytes:
    """Make a bundle. It holds no time, so the same files give the same bytes."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = documents.as_bytes(Bundle(files=checksums, suite=suite, command=command, versions=versions))
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, content in sorted({MANIFEST: manifest, **files}.items()):
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED, 9)
    return output.getvalue()


def is_bundle(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return MANIFEST in archive.namelist()


def as_stores(places: Iterable[Path]) -> list[Path]:
    """Give each bundle's place to a store of its runs, which lasts as long as this process."""
    return [_opened(place) / RUNS if place.is_file() else place for place in places]


def is_unpacked(store: Path) -> bool:
    return store.name == RUNS and store.with_name(MANIFEST).is_file()


def suite_in(places: Iterable[Path]) -> str | None:
    """The suite that a lone bundle was made for."""
    first, *others = as_stores(places)
    if others or not is_unpacked(first):
        return None
    bundle = documents.read(first.with_name(MANIFEST), Bundle)
    name = bundle.suite if bundle else None
    return str(first.parent / name) if name and name.startswith(f"{SUITE}/") else name


def _opened(file: Path) -> Path:
    status = file.stat()
    return _unpacked(file.absolute(), status.st_size, status.st_ctime_ns)


@cache
def _unpacked(file: Path, *stamp: int) -> Path:
    if not is_bundle(file):
        raise InputError(f"'{file}' is neither a store's folder nor a whole file from `bench bundle`.")
    folder = Path(tempfile.mkdtemp(prefix="feddg-bench-bundle-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        with zipfile.ZipFile(file) as archive:
            _require_harmless(file, archive.infolist())
            _unpack(file, archive, folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise Damaged(file, str(error).rstrip(".")) from error
    return folder


def _too_large(file: Path) -> InputError:
    return InputError(
        f"'{file}' unpacks to more than {MOST_BYTES / 1e9:g} GB or {MOST_FILES:,} files, the limit."
    )


def _require_harmless(file: Path, members: list[zipfile.ZipInfo]) -> None:
    # zipfile reads no more of a member than its stated size.
    if len(members) > MOST_FILES or sum(member.file_size for member in members) > MOST_BYTES:
        raise _too_large(file)
    for member in members:
        if not _IS_PLAIN.fullmatch(member.filename.removesuffix("/")):
            raise InputError(
                f"'{file}' has a file outside its own folder, {member.filename!r}, and is refused."
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others know no bound.
            raise InputError(f"'{file}' is not compressed as `bench bundle` does it, and is refused.")


def _unpack(file: Path, archive: zipfile.ZipFile, folder: Path) -> None:
    def content_of(name: str) -> bytes:
        with archive.open(name) as member:
            return member.read(archive.getinfo(name).file_size)

    (folder / MANIFEST).write_bytes(content_of(MANIFEST))
    try:
        bundle = documents.read(folder / MANIFEST, Bundle)
    except InputError as error:
        raise InputError(str(error).replace(str(folder), str(file))) from None
    assert bundle
    names = {name for name in archive.namelist() if not name.endswith("/")} - {MANIFEST}
    if strangers := sorted(names ^ bundle.files.keys()):
        raise Damaged(file, f"{strangers[0]} was added or removed")
    if bundle.suite and bundle.suite not in names and not bundle.suite.isalnum():
        raise Damaged(file, f"it lacks its suite, {bundle.suite}")
    (folder / RUNS).mkdir()
    for name, checksum in bundle.files.items():
        if hashlib.sha256(content := content_of(name)).hexdigest() != checksum:
            raise Damaged(file, f"{name} doesn't match its checksum")
        # No other file is ever unpacked, so a bundle's code can't run.
        if name == DOCUMENTS:
            _unpack_documents(file, content, folder / RUNS)
        elif re.fullmatch(f"{SUITE}/[^/]+", name):
            _write(folder / name, content)


def _unpack_documents(file: Path, lines: bytes, store: Path) -> None:
    if lines.count(b"\n") > MOST_FILES:
        raise _too_large(file)
    for number, line in enumerate(lines.splitlines(), 1):
        if not (found := _LINE.fullmatch(line)):
            raise Damaged(file, f"line {number} of {DOCUMENTS} is no file of a store")
        _write(store / found[1].decode(), found[2] + b"\n")


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
