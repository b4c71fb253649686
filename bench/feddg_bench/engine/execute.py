"""The one function that every launcher maps over its jobs."""

import contextlib
import errno
import logging
import sys
import tempfile
import time
import traceback
from pathlib import Path

from filelock import Timeout

from feddg_bench.config.plugins import describe, only_noted_code
from feddg_bench.engine.devices import choose_device, configured, require_usable
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.engine.run import Run
from feddg_bench.errors import Diverged, InputError, RunError
from feddg_bench.hooks.tensors import Tensors
from feddg_bench.store import documents
from feddg_bench.store.checkpoint import discard, read_model
from feddg_bench.store.documents import Damaged
from feddg_bench.store.identity import PartSpec
from feddg_bench.store.records import Record
from feddg_bench.store.runs import Failure, RunFolder
from feddg_bench.system.files import refresh, remove

log = logging.getLogger(__name__)


class _ModelMissing(RunError):
    """A stage needs a model that the store lacks, so no worker can compute it."""


def execute(job: Job, wait: bool = True) -> Outcome:
    """Do whatever the job still needs. Without `wait`, answer `busy` in place of waiting for a lock."""
    folder, started = job.folder, time.perf_counter()
    try:
        with folder.lock().acquire(blocking=wait):
            refresh(folder.path)
            for leftover in [folder.failure_file, *folder.path.glob(".model-*.partial")]:
                remove(leftover)
            record = _complete(job, wait)
            claim = folder.claim()  # Another command may have asked for more models than this one.
            keep = claim.keeping(job.keep_models).keep_models if claim else job.keep_models
            for file in folder.spare_models(record, keep) if record else []:
                remove(file)
        return Outcome(run=folder.id, state="done", seconds=time.perf_counter() - started)
    except Timeout as held:
        return Outcome(run=folder.id, state="busy", lock=Path(held.lock_file))
    except Exception as error:
        if job.traceback:
            log.error(traceback.format_exc())
        lasting = isinstance(error, Diverged | _ModelMissing)
        return fail(job, _reason(error), diverged=isinstance(error, Diverged), retry=not lasting)


def execute_remotely(job: str) -> str:
    """Execute a job, from JSON to JSON, on a cluster's worker, which may lack the submitter's files."""
    parsed = Job.model_validate_json(job)
    for path in (parsed.folder.path, parsed.data.table):
        refresh(path.parent)
        if not path.exists():
            reason = (
                f"The worker can't see '{path}'. The store and the cache must be on a shared file system."
            )
            print(reason, file=sys.stderr)
            return Outcome(run=parsed.spec.id, state="failed", reason=reason).model_dump_json()
    return execute(parsed, wait=False).model_dump_json()


def fail(job: Job, reason: str, diverged: bool = False, retry: bool = True) -> Outcome:
    """Write a failure down for `bench status`, and return it as an outcome."""
    with contextlib.suppress(OSError):  # The disk may be what failed.
        documents.write(job.folder.failure_file, Failure(reason=reason, diverged=diverged))
    return Outcome(run=job.spec.id, state="failed", reason=reason, diverged=diverged, retry=retry)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        what = f"'{error.filename}'" if error.filename else f"({describe(error)})"
        return f"No room to write {what}: {error.strerror}. Free some, and repeat the command to resume."
    return str(error) if isinstance(error, RunError | InputError) else describe(error)


def _complete(job: Job, wait: bool) -> Record | None:
    """Train and compute the stages. Return the record, or None if the job stops before the last round."""
    folder = job.folder
    record = _sound_record(folder)
    stages = [stage for stage in job.stages if not (record and _has_score(folder, stage, record))]
    if record and not stages:
        return record
    device = choose_device(job.device)
    require_usable(device)
    with configured(device, job.threads), only_noted_code():
        run = Run(job, device, wait)
        if not record and job.until_round:
            run.train(job.until_round)
            return None
        record = record or run.finish(run.train())
        discard(folder.checkpoint_folder)
        selected = _selected_model(run, record) if stages else {}
        for stage in stages:
            run.adapt(stage, selected)
    return record


def _selected_model(run: Run, record: Record) -> Tensors:
    """Read the model that stages adapt. If it was not kept, as a losing trial's isn't, train it again."""
    folder, wanted = run.folder, record.selected.model_sha256
    if not folder.model_file(wanted).exists():
        _train_the_model_again(run, wanted)
    try:
        return read_model(folder.model_file(wanted), wanted)
    except Damaged as damage:
        raise _ModelMissing(
            f"{damage} A stage needs that model. To train it again, delete that file."
        ) from damage


def _train_the_model_again(run: Run, wanted: str) -> None:
    """Repeat a training in a folder of its own, so that its record stands whatever comes out."""
    log.info(f"{run.spec} kept no model, and is trained again for its stage.")
    with tempfile.TemporaryDirectory(prefix=".again-", dir=run.folder.path) as scratch:
        again = Run(run.job.model_copy(update={"results": Path(scratch), "log": []}), run.task.device)
        again.finish(again.train())
        if not again.folder.model_file(wanted).exists():
            raise _ModelMissing(
                "A stage needs the run's selected model, which was not kept. Training it again gave another"
                " one, as other hardware or library versions do. Give the command another --results."
            )
        again.folder.model_file(wanted).replace(run.folder.model_file(wanted))


def _sound_record(folder: RunFolder) -> Record | None:
    try:
        return folder.record()
    except Damaged as damage:
        documents.set_aside(damage)
        return None


def _has_score(folder: RunFolder, stage: PartSpec, record: Record) -> bool:
    try:
        return folder.stage_record(folder.stage_file(stage), record) is not None
    except Damaged as damage:
        documents.set_aside(damage)
        return False
