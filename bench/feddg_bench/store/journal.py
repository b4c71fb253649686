"""The part of a checkpoint that is not tensors: its index, and the history of the rounds played."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged
from feddg_bench.store.records import Round
from feddg_bench.system.files import sync

INDEX = "state.json"
HISTORY = "history.jsonl"


class Journal(BaseModel):
    """A checkpoint's index. Replacing this file commits a round."""

    FORMAT: ClassVar[int] = 2

    rounds: int = 0
    files: dict[str, tuple[str, int]] = {}
    """Each entry's file name and CRC-32."""
    history: tuple[int, int] = (0, 0)
    """The length and CRC-32 of the history file's committed part. It only grows, so no round is rewritten."""
    inline_history: list[Round] = []
    """Rounds that the index itself holds. They come before those of the history file."""
    notes: dict[str, Any] = {}

    def read_file(self, folder: Path, entry: str) -> bytes:
        name, checksum = self.files[entry]
        return _read_checked(folder / name, checksum)

    def read_history(self, folder: Path) -> list[Round]:
        length, checksum = self.history
        content = _read_checked(folder / HISTORY, checksum, length) if length else b""
        return [*self.inline_history, *map(Round.model_validate_json, content.splitlines())]

    def append_history(self, folder: Path, rounds: Sequence[Round]) -> None:
        """Add rounds, over whatever an interrupted write left behind the committed part."""
        length, checksum = self.history
        lines = b"".join(played.model_dump_json().encode() + b"\n" for played in rounds)
        try:
            with (folder / HISTORY).open("ab") as file:
                file.truncate(length)
                file.write(lines)
                file.flush()
                sync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder / HISTORY)) from error
        self.history = (length + len(lines), zlib.crc32(lines, checksum))


def read_journal(folder: Path) -> Journal:
    return documents.read(folder / INDEX, Journal) or Journal()


def _read_checked(path: Path, checksum: int, length: int | None = None) -> bytes:
    """Read a file, or its first `length` bytes, and check the CRC-32."""
    try:
        content = path.read_bytes()[:length]
    except FileNotFoundError:
        raise Damaged(path, "it is gone") from None
    if zlib.crc32(content) != checksum:
        raise Damaged(path, "its content doesn't match its checksum")
    return content
