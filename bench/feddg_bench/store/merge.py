"""Copying finished runs from one store into another.

A run's record is copied last, and makes the run real. So a kill leaves each run whole or absent.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import Timeout

from feddg_bench.errors import InputError
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged
from feddg_bench.store.locks import require_locks
from feddg_bench.store.plans import merge_plans
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder, require_store, run_folders
from feddg_bench.store.verify import check_model, model_files
from feddg_bench.system.files import remove, write_atomically

Verdict = Literal["copied", "in both", "different", "unfinished", "in use", "unreadable"]


@dataclass
class Merged:
    """What became of one run of a source."""

    source: RunFolder
    verdict: Verdict
    detail: str = ""
    problems: list[str] = field(default_factory=list)
    """About the source's files that were left out."""


def merge(sources: Sequence[Path], results: Path) -> Iterator[Merged]:
    """Copy what `results` lacks of the sources' finished runs. No sound file in it is replaced."""
    folders = [folder for source in sources for folder in _source_folders(source, results)]
    if results.is_file():
        raise InputError(f"'{results}' is a file. --results takes a folder.")
    results.mkdir(parents=True, exist_ok=True)
    require_locks(results)
    for store in sources:
        merge_plans(store, results)
    for source in folders:
        yield merge_run(source, RunFolder(results, source.id))


def _source_folders(source: Path, results: Path) -> list[RunFolder]:
    if source.resolve() == results.resolve():
        raise InputError(f"'{source}' is the store to merge into. Name another source, or another --results.")
    require_store(source)
    return run_folders(source)


def merge_run(source: RunFolder, target: RunFolder) -> Merged:
    try:
        theirs = source.record()
    except (InputError, OSError) as error:
        return Merged(source, "unreadable", problems=[str(error)])
    if not theirs:
        return Merged(source, "unfinished")
    try:
        with target.lock().acquire(blocking=False):
            return _merge_finished(source, theirs, target)
    except Timeout:
        return Merged(source, "in use", f"{theirs.spec}: another process is working on it here.")


def _merge_finished(source: RunFolder, theirs: Record, target: RunFolder) -> Merged:
    ours = None
    with contextlib.suppress(Damaged):
        ours = target.record()
    record, problems = ours or theirs, list[str]()
    models = [
        file
        for file, digest in model_files(source, record).items()
        if _copy(file, target, partial(_holds_model, digest), problems)
    ]
    stages = [
        file
        for file in source.stage_files()
        if _copy(file, target, partial(target.stage_record, record=record), problems)
    ]
    if not ours:
        if source.claim() and not target.claim_file.exists():
            write_atomically(target.claim_file, source.claim_file.read_bytes())
        documents.mark_damaged(target.record_file)
        write_atomically(target.record_file, source.record_file.read_bytes())
        remove(target.failure_file)
        return Merged(source, "copied", problems=problems)

    if models:
        target.keep_at_least(claim.keep_models if (claim := source.claim()) else "all")
    added = f" Added {len(stages)} stage score(s) and {len(models)} model(s)." if stages or models else ""
    if _outcome(ours) == _outcome(theirs):
        return Merged(source, "in both", f"{ours.spec}: the same result on both sides.{added}", problems)
    detail = f"{ours.spec}: kept this store's {_described(ours)}, and not {_described(theirs)}.{added}"
    return Merged(source, "different", detail, problems)


def _copy(file: Path, target: RunFolder, is_wanted: Callable[[Path], object], problems: list[str]) -> bool:
    """Copy a file if it is sound, and the target has no sound one. `is_wanted` raises if it is damaged."""
    copy = target.path / file.name
    if not file.exists():
        return False
    with contextlib.suppress(Damaged):
        if copy.exists() and is_wanted(copy):
            return False
    try:
        if not is_wanted(file):
            return False
        content = file.read_bytes()
    except (InputError, OSError) as error:
        problems.append(str(error))
        return False
    documents.mark_damaged(copy)
    write_atomically(copy, content)
    return True


def _holds_model(digest: str, file: Path) -> bool:
    check_model(file, digest)
    return True


def _outcome(record: Record) -> object:
    """What two copies of a run must agree in. A copy may lack the counts by class and the clients' scores."""
    models = [kept.model_dump(exclude={"scores", "counts"}) for kept in (record.selected, record.last)]
    return models, record.without_client_scores().rounds


def _described(record: Record) -> str:
    """Describe a copy without its target score, since it may be a losing trial."""
    selected, environment = record.selected, record.environments[-1]
    return (
        f"source validation {selected.source_val:.2f}% (model {selected.model_sha256[:8]},"
        f" {environment.device},"
        f" {environment.precision}, {environment.threads} thread(s))"
    )
