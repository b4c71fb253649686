"""A store is a folder with one subfolder per training, named by the training's id."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from filelock import FileLock
from pydantic import BaseModel

from feddg_bench.config.study import WHILE_LEADING
from feddg_bench.errors import InputError, first_few, missing
from feddg_bench.store import documents
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.claims import Claim
from feddg_bench.store.documents import Damaged
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.journal import INDEX, Journal, read_journal
from feddg_bench.store.locks import OWNER_LOCK, is_held
from feddg_bench.store.queue import is_live
from feddg_bench.store.records import Record, Round, StageRecord
from feddg_bench.system.files import HEX, remove


class Failure(BaseModel):
    """Why a run's last attempt failed."""

    reason: str
    diverged: bool = False


class Ticket(BaseModel):
    """The Slurm job that a run was submitted as."""

    FORMAT: ClassVar[int] = 2

    job: str
    clusters: str = ""
    """As after sbatch's `--clusters`."""


class RunFolder:
    """The files of one training."""

    def __init__(self, results: Path, run: str) -> None:
        self.id = run
        self.path = results / run
        self.record_file = self.path / "record.json"
        self.claim_file = self.path / "plan.json"
        self.failure_file = self.path / "failure.json"
        self.ticket_file = self.path / "slurm.json"
        self.lock_file = self.path / OWNER_LOCK
        self.checkpoint_folder = self.path / "checkpoint"

    def stage_file(self, stage: PartSpec) -> Path:
        return self.path / f"stage-{stage.id}.json"

    def model_file(self, digest: str) -> Path:
        return self.path / f"model-{digest[:16]}.safetensors"

    def lock(self) -> FileLock:
        """Make the lock that whoever works on this run must hold."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.lock_file)

    def has_documents(self) -> bool:
        return self.record_file.exists() or self.claim_file.exists()

    def is_running(self) -> bool:
        return is_held(self.lock_file)

    def record(self) -> Record | None:
        record = documents.read(self.record_file, Record)
        if record and record.spec.id != self.id:
            raise Damaged(self.record_file, f"it belongs to the run {record.spec.id}")
        return record

    def stage_record(self, file: Path, record: Record) -> StageRecord | None:
        """Read a stage's score. None if it is absent, or was measured on another model than the record's."""
        found = documents.read(file, StageRecord)
        return found if found and found.model_sha256 == record.selected.model_sha256 else None

    def is_done(self, stages: Sequence[PartSpec]) -> bool:
        with contextlib.suppress(Damaged):
            if record := self.record():
                return all(self.stage_record(self.stage_file(stage), record) for stage in stages)
        return False

    def stage_files(self) -> list[Path]:
        return sorted(self.path.glob("stage-*.json"))

    def model_files(self) -> set[Path]:
        return set(self.path.glob(f"model-{HEX * 16}.safetensors"))

    def spare_models(self, record: Record, keep: str) -> list[Path]:
        """List the model files beyond `keep`. The selected model stays while a stage still needs it."""
        claim = self.claim()
        wanted = {*self.stage_files(), *map(self.stage_file, claim.stages if claim else [])}
        try:
            scored = all(self.stage_record(file, record) for file in wanted)
        except Damaged:
            scored = False
        kept = [record.last] if keep in ("all", WHILE_LEADING) else []
        kept += record.chosen_models if keep != "none" or not scored else []
        return sorted(self.model_files() - {self.model_file(model.model_sha256) for model in kept})

    def rounds_done(self) -> int:
        """The rounds that an unfinished run has committed."""
        journal = documents.read_or_none(self.checkpoint_folder / INDEX, Journal)
        return journal.rounds if journal else 0

    def history_so_far(self) -> list[Round]:
        """The history of an unfinished run. Empty if it has none that is sound."""
        try:
            return read_journal(self.checkpoint_folder).read_history(self.checkpoint_folder)
        except Damaged:
            return []

    def failure(self) -> str | None:
        failure = documents.read_or_none(self.failure_file, Failure)
        return failure.reason if failure else None

    def has_diverged(self) -> bool:
        failure = documents.read_or_none(self.failure_file, Failure)
        return bool(failure and failure.diverged)

    def ticket(self) -> Ticket | None:
        return documents.read_or_none(self.ticket_file, Ticket)

    def claim(self) -> Claim | None:
        return documents.read_or_none(self.claim_file, Claim)

    def note_claim(self, claim: Claim) -> None:
        """Remember that this run was asked for, so that reports can show it while it is missing."""
        earlier = self.claim()
        # A command may ask for fewer models than an earlier one, but not for fewer than are kept or awaited.
        has_claim = earlier and (
            claim.keep_models == WHILE_LEADING or is_live(self.path.parent, earlier.command)
        )
        if has_claim or self.record_file.exists():
            claim = claim.keeping(earlier.keep_models if earlier else "all")
        documents.write(self.claim_file, claim.after(earlier) if earlier else claim)
        remove(self.failure_file)

    def keep_at_least(self, models: str) -> None:
        """Note that a user wants these models of a run that was asked for before."""
        if (claim := self.claim()) and (keeping := claim.keeping(models)) != claim:
            documents.write(self.claim_file, keeping)


def auxiliary_folders(results: Path) -> list[Path]:
    """List the folders of the auxiliary networks that runs share."""
    return sorted(results.glob(f"auxiliary/{HEX * 16}/"))


def require_store(folder: Path) -> None:
    """Refuse a folder that holds no run."""
    if not any(run.has_documents() for run in run_folders(folder)):
        inner = next(folder.glob("*/*/record.json"), None) or next(folder.glob("*/*/*/record.json"), None)
        hint = f" Did you mean '{inner.parents[1]}'?" if inner else ""
        raise InputError(f"'{folder}' holds no runs, so it is not a store.{hint}")


def run_folders(results: Path) -> list[RunFolder]:
    return [RunFolder(results, run) for run in run_ids(results)]


def run_ids(results: Path) -> list[str]:
    if not results.exists():
        raise InputError(
            f"{missing('results folder', results)} `bench run` makes one, and --results names another."
        )
    if not results.is_dir():
        raise InputError(f"'{results}' is a file, and this command's --results takes a folder.")
    return sorted(entry.name for entry in results.iterdir() if re.fullmatch(r"[0-9a-f]{16}", entry.name))


def find_run(name: str, stores: Sequence[Path]) -> RunFolder:
    """Find a run by its folder, or by the start of its id."""
    if any(Path(name, file).is_file() for file in ("record.json", "plan.json")):
        return RunFolder(Path(name).absolute().parent, Path(name).absolute().name)
    found = [
        folder
        for store in as_stores(stores)
        for folder in run_folders(store)
        if folder.id.startswith(name.lower())
    ]
    if not found:
        raise InputError(
            f"No run's id starts with '{name}'. `bench status` and the CSV's column `run` have the ids."
        )
    if len(found) > 1:
        paths = first_few([folder.path for folder in found])
        raise InputError(f"'{name}' fits {len(found)} runs. Give more of its id, or its folder: {paths}.")
    return found[0]
