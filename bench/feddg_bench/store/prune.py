"""Freeing a store's disk. No record, score or checkpoint of an unfinished run is ever removed."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from feddg_bench.errors import InputError
from feddg_bench.store import plans
from feddg_bench.store.journal import INDEX
from feddg_bench.store.locks import OWNER_LOCK, is_held, require_locks
from feddg_bench.store.queue import command_files, is_live
from feddg_bench.store.runs import RunFolder, auxiliary_folders, run_folders
from feddg_bench.system.files import PARTIAL_FILES, remove, size_of

_SLURM_FILE = re.compile(
    r"(\d+)(_\d+)*_(submission\.sh|submitted\.pkl|result\.pkl|log\.(out|err)|receipt\.json)"
)


@dataclass(frozen=True)
class Spare:
    """A file that no result depends on."""

    kind: str
    path: Path
    size: int


def prune(results: Path, keep_models: str, confirmed: bool) -> Iterator[Spare]:
    """Yield the spare files, and if `confirmed`, remove each one first. Live runs are passed over."""
    folders = run_folders(results)
    if confirmed:
        require_locks(results)
    commands = command_files(results)
    in_use = any(map(is_held, commands))
    for folder in folders:
        if not (in_use and (claim := folder.claim()) and is_live(results, claim.command)):
            find = partial(_spare_in_run, folder, keep_models, in_use)
            yield from _clear(folder.lock_file, find, confirmed)

    at_rest = not in_use and all(map(_is_finished, folders))
    for network in auxiliary_folders(results):
        find = partial(_spare_in_auxiliary, network, at_rest and keep_models == "none")
        yield from _clear(network / OWNER_LOCK, find, confirmed)
    for lock in commands:
        yield from _clear(lock, list, confirmed)
    if at_rest:
        logs = partial(_slurm_logs, results / "slurm", folders)
        yield from _clear(results / "slurm/submit.lock", logs, confirmed)
    partials = [*results.glob(PARTIAL_FILES), *(results / plans.FOLDER).glob(PARTIAL_FILES)]
    for spare in [] if in_use else _spares("partial file", partials):
        if not confirmed or remove(spare.path):
            yield spare


def _clear(lock: Path, find: Callable[[], list[Spare]], confirmed: bool) -> list[Spare]:
    """Find the spare files that a lock guards, the lock among them, unless someone holds it."""
    stale = _spares("lock", [lock] if lock.exists() else [])
    if is_held(lock) or not (listed := find() + stale):
        return []
    if not confirmed:
        return listed
    with contextlib.suppress(Timeout), FileLock(lock).acquire(blocking=False):
        # Found again under the lock, since a worker may have come and gone.
        removed = [spare for spare in find() if remove(spare.path)]
        for folder in {spare.path.parent for spare in removed} - {lock.parent}:
            with contextlib.suppress(OSError):
                folder.rmdir()
        return removed + (stale if remove(lock) else [])
    return []


def _spare_in_run(folder: RunFolder, keep_models: str, in_use: bool) -> list[Spare]:
    # A live command writes plans and tickets without the run's lock.
    partials = [file for file in folder.path.rglob(PARTIAL_FILES) if not (in_use and ".json." in file.name)]
    found = _spares("partial file", partials)
    with contextlib.suppress(
        InputError
    ):  # With a damaged or newer record, there is no telling what is spare.
        if record := folder.record():
            found += _spares("model", folder.spare_models(record, keep_models))
            found += _checkpoint_files("spent checkpoint", folder.checkpoint_folder)
    return found


def _spare_in_auxiliary(network: Path, whole: bool) -> list[Spare]:
    found = _spares("partial file", network.rglob(PARTIAL_FILES))
    return found + (_checkpoint_files("auxiliary network", network / "checkpoint") if whole else [])


def _slurm_logs(logs: Path, runs: Iterable[RunFolder]) -> list[Spare]:
    """List what submitit and our tasks wrote for the Slurm jobs that our tickets and receipts name."""
    tasks = [ticket.job for run in runs if (ticket := run.ticket())]
    tasks += [file.name for file in logs.glob("*_receipt.json")]
    ours = {task.partition("_")[0] for task in tasks}
    matches = {file: _SLURM_FILE.fullmatch(file.name) for file in logs.glob("*")}
    found = _spares("Slurm log", (file for file, match in matches.items() if match and match[1] in ours))
    return sorted(found, key=lambda spare: spare.path.name.endswith("_receipt.json"))


def _checkpoint_files(kind: str, folder: Path) -> list[Spare]:
    """List a checkpoint's files with its index first, so that a kill leaves none and not a damaged one."""
    found = _spares(kind, folder.glob("[!.]*"))
    return sorted(found, key=lambda spare: spare.path.name != INDEX)


def _is_finished(folder: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        claim = folder.claim()
        return folder.is_done(claim.stages if claim else [])
    return False


def _spares(kind: str, files: Iterable[Path]) -> list[Spare]:
    return [Spare(kind, file, size_of(file)) for file in sorted(files)]
