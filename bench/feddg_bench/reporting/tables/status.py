"""What `bench status` shows."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from feddg_bench.errors import RunError
from feddg_bench.reporting.tables.table import Table, cells, size_text
from feddg_bench.store.claims import Claim
from feddg_bench.store.documents import Damaged
from feddg_bench.store.identity import marks
from feddg_bench.store.queue import is_live, slurm_queue
from feddg_bench.store.records import Record
from feddg_bench.store.runs import RunFolder, run_folders
from feddg_bench.system.files import size_of

log = logging.getLogger(__name__)

_STATES = ("done", "running", "queued", "stopped", "failed", "damaged")
_ORDER = ("Data set", "Recipe", "Target", "Seed")
_COLUMNS = {
    "Run": "l",
    "Data set": "l",
    "Recipe": "l",
    "Target": "l",
    "Seed": "r",
    "State": "l",
    "Rounds": "r",
    "Size": "r",
    "Detail": "l",
}


def status_table(stores: Sequence[Path]) -> Table:
    """List every run of the stores with its state and size. With several stores, a column names them."""
    queue, rows, notes = cache(_queue), [], []
    for store in stores:
        live = cache(partial(is_live, store))
        found = list(filter(None, (_row(folder, queue, live) for folder in run_folders(store))))
        found.sort(key=lambda row: (_STATES.index(row["State"]), *(row[name] for name in _ORDER)))
        counts = Counter(row["State"] for row in found)
        tally = ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state]) or "No runs yet"
        notes.append(f"{f'{store}: ' if len(stores) > 1 else ''}{tally}. {_disk_use(store)}")
        rows += [row | {"Store": store} for row in found]
    columns = ({"Store": "l"} if len(stores) > 1 else {}) | _COLUMNS
    lines = [cells(*(row[name] for name in columns)) for row in rows]
    return Table("status", "", list(columns), lines, "".join(columns.values()), notes=notes)


def _row(
    folder: RunFolder, queue: Callable[[str], dict[str, str]], live: Callable[[str], bool]
) -> dict[str, Any] | None:
    claim, record = folder.claim(), None
    try:
        if record := folder.record():
            for file in folder.stage_files():
                folder.stage_record(file, record)
        state, detail = _state(folder, claim, record, queue, live)
    except Damaged as damage:
        state, detail = "damaged", f"{damage} Repeat the command to redo it."
    row = {"Run": folder.id, "State": state, "Size": size_text(size_of(folder.path)), "Detail": detail}
    if not (source := record or claim):
        unknown = {"Data set": "?", "Recipe": "?", "Target": "?", "Seed": -1, "Rounds": ""}
        return row | unknown if state == "damaged" else None
    spec, total, stages = source.spec, source.spec.rounds, claim.stages if claim else []
    return row | {
        "Data set": spec.data.name,
        "Recipe": spec.marked_recipe + "".join(f" [+{stage.label}{marks([stage])}]" for stage in stages),
        "Target": spec.place,
        "Seed": spec.seed,
        "Rounds": f"{total if record else folder.rounds_done()}/{total}",
    }


def _disk_use(store: Path) -> str:
    patterns = {
        "models": "*/model-*.safetensors",
        "checkpoints": "*/checkpoint",
        "auxiliary networks": "auxiliary",
    }
    sizes = {name: sum(map(size_of, store.glob(pattern))) for name, pattern in patterns.items()}
    shares = ", ".join(f"{size_text(size)} of {name}" for name, size in sizes.items() if size)
    return f"{size_text(size_of(store))} on disk{shares and f', with {shares}'}."


def _queue(clusters: str) -> dict[str, str]:
    try:
        return slurm_queue(clusters)
    except RunError as error:
        log.warning(f"{error} Queued Slurm jobs are shown as stopped.")
        return {}


def _state(
    folder: RunFolder,
    claim: Claim | None,
    record: Record | None,
    queue: Callable[[str], dict[str, str]],
    live: Callable[[str], bool],
) -> tuple[str, str]:
    if record and all(
        folder.stage_record(folder.stage_file(stage), record) for stage in (claim.stages if claim else [])
    ):
        return "done", ""
    ticket, in_slurm = folder.ticket(), ""
    if ticket and (state := queue(ticket.clusters).get(ticket.job)):
        in_slurm = f"Slurm job {ticket.job}: {state}"
    if folder.is_running():
        return "running", in_slurm
    if reason := folder.failure():
        return "failed", reason
    if in_slurm or (claim and live(claim.command)):
        return "queued", in_slurm
    return "stopped", "Repeat the command to resume."
