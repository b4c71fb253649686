"""Checking every checksum in a store. Nothing is changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from feddg_bench.errors import InputError
from feddg_bench.store import documents, plans
from feddg_bench.store.claims import Claim
from feddg_bench.store.documents import Damaged
from feddg_bench.store.journal import read_journal
from feddg_bench.store.locks import OWNER_LOCK, is_held
from feddg_bench.store.records import Record, StageRecord
from feddg_bench.store.runs import Failure, RunFolder, Ticket, auxiliary_folders, run_folders

_REDO = "Repeat the run's `bench run`, or take a sound copy from another store with `bench store merge`."
_REPLACE_MODEL = (
    "The run's scores stand. For the model, repeat its `bench run` with another --results, and bring that"
    " store, or a backup, into this one with `bench store merge`."
)
_RESTART = "Repeat the `bench run`: it trains this from its first round."
_DELETE = "It holds no result: delete it."


@dataclass
class Findings:
    records: int = 0
    models: int = 0
    checkpoints: int = 0
    absent_models: int = 0
    live: int = 0
    """The checkpoints that were left out, because they are being written."""
    problems: list[str] = field(default_factory=list)
    """Each names a file, and how to make it good."""

    def check(self, read: Callable[[], object], remedy: str) -> bool:
        try:
            read()
        except Damaged as damage:
            self.problems.append(f"{damage} {remedy}")
        except (InputError, OSError) as error:
            self.problems.append(str(error))
        else:
            return True
        return False


def verify(results: Path) -> Findings:
    found = Findings()
    for folder in run_folders(results):
        _verify_run(folder, found)
    for file in plans.plan_files(results):
        found.check(partial(documents.read, file, plans.Plan), plans.REMEDY)
    for network in auxiliary_folders(results):
        _verify_checkpoint(network, found)
    return found


def model_files(folder: RunFolder, record: Record) -> dict[Path, str]:
    """Name the files of a record's selected and last model, each with its digest. They may be one."""
    return {
        folder.model_file(kept.model_sha256): kept.model_sha256
        for kept in (*record.chosen_models, record.last)
    }


def check_model(file: Path, digest: str) -> None:
    """Raise Damaged unless the file holds the model with this digest."""
    from feddg_bench.store.checkpoint import read_model  # It imports torch, which records alone don't need.

    read_model(file, digest)


def _verify_run(folder: RunFolder, found: Findings) -> None:
    for file, kind in (
        (folder.claim_file, Claim),
        (folder.failure_file, Failure),
        (folder.ticket_file, Ticket),
    ):
        found.check(partial(documents.read, file, kind), _DELETE)
    for file in folder.stage_files():
        found.check(partial(documents.read, file, StageRecord), _REDO)
        found.records += 1
    if not folder.record_file.exists():
        _verify_checkpoint(folder.path, found)
        return
    found.records += 1
    if found.check(folder.record, _REDO) and (record := folder.record()):
        for file, digest in model_files(folder, record).items():
            if file.exists():
                found.check(partial(check_model, file, digest), _REPLACE_MODEL)
                found.models += 1
            else:
                found.absent_models += 1


def _verify_checkpoint(owner: Path, found: Findings) -> None:
    if is_held(owner / OWNER_LOCK):
        found.live += 1
    elif (owner / "checkpoint").exists():
        found.check(partial(_check_checkpoint, owner / "checkpoint"), _RESTART)
        found.checkpoints += 1


def _check_checkpoint(folder: Path) -> None:
    journal = read_journal(folder)
    journal.read_history(folder)
    for entry in {
        name: entry for entry, (name, _) in journal.files.items()
    }.values():  # Entries may share a file.
        journal.read_file(folder, entry)
