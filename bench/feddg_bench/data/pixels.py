"""The pixel cache: every image decoded once, into one file of rows that each have a checksum."""

import errno
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from feddg_bench.data.cache import in_parallel, read_note, read_verified, stamp, write_note, writing_to
from feddg_bench.data.images import UnreadableImage, decode
from feddg_bench.data.listing import Item
from feddg_bench.system.files import json_digest, sync

log = logging.getLogger(__name__)

_DECODER_VERSION = 1
_SHARE_OF_FREE_DISK = 0.8


@dataclass(frozen=True)
class Pixels:
    """A data set's decoded images, with one row for each distinct file."""

    file: Path | None
    """Raw uint8, rows × side × side × 3. None when the images are read from their own files."""
    rows: dict[str, int]
    """Each file's row, by its digest."""
    shapes: np.ndarray
    """Each row's original width and height."""
    checksums: np.ndarray
    """Each row's CRC-32."""
    errors: dict[str, str]
    """Why a file can't be decoded, by its digest."""
    cropped: bool


def cached_pixels(items: Sequence[Item], side: int, cache: Path, cropped: bool = False) -> Pixels:
    """Return the items' pixels, which are decoded unless the cache holds them undamaged."""
    paths = dict(sorted((item.digest, item.path) for item in items))
    name = f"{json_digest([_DECODER_VERSION, list(paths)])[:24]}-{side}"
    if cropped:
        name += "-cropped"
    file = cache / "pixels" / f"{name}.u8"
    note_file, row_bytes = file.with_suffix(".note"), side * side * 3
    file.parent.mkdir(parents=True, exist_ok=True)

    with writing_to(file), FileLock(file.with_suffix(".lock")):
        file.with_suffix(".partial").unlink(missing_ok=True)
        note = read_note(note_file)
        if file.exists() and not (note and _is_intact(file, note, row_bytes)):
            if note:
                log.warning(f"The cached images in '{file}' are damaged, and are made again.")
            file.unlink()
        use_file = file.exists() or _disk_can_spare(len(paths) * row_bytes, cache)
        if note is None or (use_file and not file.exists()):
            log.info(f"Decoding {len(paths):,} images at {side} pixels, once.")
            note = _decode_all(paths, side, cropped, file if use_file else None)
        current = stamp(str(file)) if use_file else []
        if note.get("stamp") != current:
            write_note(note_file, note | {"stamp": current})
    rows = {digest: row for row, digest in enumerate(paths)}
    checksums = np.array(note["checksums"], np.uint32)
    shapes = np.array(note["shapes"])
    return Pixels(file if use_file else None, rows, shapes, checksums, note["errors"], cropped)


def _is_intact(file: Path, note: dict[str, Any], row_bytes: int) -> bool:
    """Check every row, but only if the file was touched. Workers check each row that they read."""
    if note["stamp"] == stamp(str(file)):
        return True
    with file.open("rb") as rows:
        return all(zlib.crc32(rows.read(row_bytes)) == checksum for checksum in note["checksums"])


def _disk_can_spare(needed: int, cache: Path) -> bool:
    if needed <= _SHARE_OF_FREE_DISK * shutil.disk_usage(cache).free:
        return True
    log.warning(
        f"The decoded images need {needed / 1e9:.1f} GB, more than '{cache}' can spare. They will be read"
        " from their files, which gives the same results more slowly. --cache can name a larger disk."
    )
    return False


def _decode_all(paths: dict[str, str], side: int, cropped: bool, file: Path | None) -> dict[str, Any]:
    """Decode each image, into the file if there is one. Return their shapes, checksums and errors."""
    errors = {}
    partial = file.with_suffix(".partial") if file else Path(os.devnull)

    def store(job: tuple[int, str]) -> tuple[tuple[int, int], int]:
        row, digest = job
        try:
            pixels, shape = decode(read_verified(paths[digest], digest), side, cropped)
        except UnreadableImage as error:
            errors[digest] = str(error)
            pixels, shape = np.zeros((side, side, 3), np.uint8), (0, 0)
        content = pixels.tobytes()
        # Plain writes, not a mapping: a full disk is then an error and not a crash.
        if os.pwrite(output.fileno(), content, row * len(content)) != len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return shape, zlib.crc32(content)

    try:
        with partial.open("wb") as output:
            shapes, checksums = zip(*in_parallel(store, list(enumerate(paths))), strict=True)
            if file:
                sync(output.fileno())
                partial.replace(file)
    finally:
        if file:
            partial.unlink(missing_ok=True)
    return {"shapes": shapes, "checksums": checksums, "errors": errors}
