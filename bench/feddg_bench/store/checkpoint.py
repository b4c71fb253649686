"""Tensors that outlive a round, committed atomically.

Files are never overwritten. A round writes new ones, and counts once `state.json` names them.
"""

import contextlib
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from feddg_bench.errors import InputError
from feddg_bench.hooks.tensors import Tensors, copies_on, count_bytes, digest, to_bytes
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged
from feddg_bench.store.journal import HISTORY, INDEX, Journal, read_journal
from feddg_bench.store.migrations import checkpoints as migration
from feddg_bench.store.records import Round
from feddg_bench.system.files import refresh, remove, write_atomically

_MOST_UNWRITTEN_BYTES = 2**26


class Checkpoint:
    """Named sets of tensors, as of the last committed round. A damaged checkpoint starts afresh.

    Where rounds are quicker than the disk, an `interval` in seconds keeps commits in memory for that long.
    """

    def __init__(self, folder: Path, device: torch.device, interval: float = 0) -> None:
        self.folder, self.device = folder, device
        self._interval, self._written_at = interval, time.monotonic()
        self._unwritten: dict[str, Tensors] = {}
        self._unwritten_bytes = 0
        self.seconds = 0.0
        refresh(folder)
        try:
            self._journal = read_journal(folder)
            self.history = self._journal.read_history(folder)
            for entry in self._journal.files:
                self._journal.read_file(folder, entry)
        except Damaged as damage:
            documents.set_aside(damage)
            if (kept := damage.path.with_name(damage.path.name + ".damaged")).exists():
                kept.replace(folder.parent / kept.name)
            discard(folder)
            self._journal, self.history = Journal(), []
        self._written_history = len(self.history)

    @property
    def rounds(self) -> int:
        return self._journal.rounds

    @property
    def notes(self) -> dict[str, Any]:
        return self._journal.notes

    def load(self, entry: str, device: torch.device | str | None = None) -> Tensors:
        """Read what was last saved as this entry, committed or not. Empty if nothing was."""
        if entry in self._unwritten:
            return copies_on(self._unwritten[entry], device or self.device)
        started = time.perf_counter()
        tensors = copies_on(migration.read_entry(entry, self._read_tensors), device or self.device)
        self.seconds += time.perf_counter() - started
        return tensors

    def save(self, entry: str, tensors: Tensors) -> None:
        self._forget(entry)
        if tensors:
            self._hold(entry, copies_on(tensors, "cpu") if self._interval else tensors)
            if not self._interval or self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                self._write_tensors()

    def keep_as(self, entry: str, alias: str) -> None:
        """Keep an entry's present tensors under a second name, if it has any."""
        self._forget(alias)
        if entry in self._unwritten:
            self._hold(alias, self._unwritten[entry])
        elif entry in self._journal.files:
            self._journal.files[alias] = self._journal.files[entry]

    def commit(self, notes: dict[str, Any], played: Round | None = None) -> None:
        """End a round: with what was saved, its notes, and its line of the history."""
        if played:
            self.history.append(played)
        self._journal.notes = notes
        due = time.monotonic() - self._written_at >= self._interval
        if due:
            self._write_tensors()
        self._journal.rounds += 1
        if due:
            self._write_index()

    def _hold(self, entry: str, tensors: Tensors) -> None:
        self._unwritten[entry] = tensors
        self._unwritten_bytes += count_bytes(tensors)

    def _forget(self, entry: str) -> None:
        self._journal.files.pop(entry, None)
        self._unwritten_bytes -= count_bytes(self._unwritten.pop(entry, {}))

    def _write_tensors(self) -> None:
        started = time.perf_counter()
        for entry in list(self._unwritten):
            name, content = f"{entry}.{self.rounds}.safetensors", to_bytes(self._unwritten[entry])
            self._forget(entry)
            write_atomically(self.folder / name, content)
            self._journal.files[entry] = (name, zlib.crc32(content))
        self.seconds += time.perf_counter() - started

    def _write_index(self) -> None:
        """Write the committed rounds' history and index, and delete the files that they no longer need."""
        started = time.perf_counter()
        self.folder.mkdir(parents=True, exist_ok=True)
        if rounds := self.history[self._written_history :]:
            self._journal.append_history(self.folder, rounds)
        documents.write(self.folder / INDEX, self._journal)
        self._written_history, self._written_at = len(self.history), time.monotonic()
        wanted = {INDEX, HISTORY, *(name for name, _ in self._journal.files.values())}
        for file in self.folder.iterdir():
            if file.name not in wanted:
                # NFS refuses to delete a file that is open somewhere. A later round tries again.
                with contextlib.suppress(OSError):
                    file.unlink()
        self.seconds += time.perf_counter() - started

    def _read_tensors(self, entry: str) -> Tensors:
        if entry not in self._journal.files:
            return {}
        return safetensors.torch.load(self._journal.read_file(self.folder, entry))


def discard(folder: Path) -> None:
    # The index goes first, so a kill in between leaves no checkpoint and not a damaged one.
    remove(folder / INDEX)
    shutil.rmtree(folder, ignore_errors=True)


def write_model(path: Path, tensors: Tensors) -> None:
    write_atomically(path, to_bytes(tensors, {"format": "1"}))


def read_model(path: Path, expected: str) -> Tensors:
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"The model '{path}' is gone: it was not kept, or was pruned. The run's scores stand. To get it"
            " back, repeat its `bench run` with another --results, and use that store or bring it into this"
            " one with `bench store merge`."
        ) from None
    except safetensors.SafetensorError as error:
        raise Damaged(path, "it is cut short, or is not a safetensors file") from error
    if digest(tensors) != expected:
        raise Damaged(path, "it is not the model that its record names")
    return tensors
