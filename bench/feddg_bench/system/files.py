"""Writing files that are whole or absent, also on a shared file system, and naming content by its digest."""

import contextlib
import errno
import hashlib
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from feddg_bench.errors import InputError

HEX = "[0-9a-f]"
PARTIAL_FILES = f".*.{HEX * 8}.partial"
"""The pattern of what a kill leaves of a write."""


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write a file so that a kill or a power cut leaves the old one or the new one. Errors name `path`."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        _make_folder(path.parent)
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            sync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def sync(descriptor: int) -> None:
    """Put what was written on the disk. On macOS, fsync alone leaves it in the drive's own cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl  # Windows has none, and must get as far as its refusal.

        with contextlib.suppress(OSError):  # Network file systems don't have it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Put a folder's entries on the disk. Until then a power cut can undo a rename."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems sync files only.
            raise
    finally:
        os.close(descriptor)


def refresh(folder: Path) -> None:
    """See what other hosts have put in a folder.

    NFS remembers for up to a minute that a file was absent. Opening the folder makes it ask the server.
    """
    with contextlib.suppress(FileNotFoundError):
        os.scandir(folder).close()


def remove(file: Path) -> bool:
    """Delete a file, and tell whether it is gone. NFS refuses to delete one that is open."""
    try:
        file.unlink(missing_ok=True)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def size_of(path: Path) -> int:
    """Count the bytes of a file, or of all that a folder holds. What vanishes meanwhile counts as 0."""
    try:
        return sum(map(size_of, path.iterdir())) if path.is_dir() else path.lstat().st_size
    except FileNotFoundError:
        return 0


def file_digest(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def json_digest(value: object) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def file_stem(name: str) -> str:
    """Make a user's name safe in file names and LaTeX labels."""
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:40].strip("-")


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Can't write to the folder '{folder}': {error.strerror}. Choose another."
        ) from error
