"""One task of a Slurm job array: several jobs in turn, and a receipt that says how they went."""

import contextlib
import os
from pathlib import Path

import submitit
from pydantic import BaseModel

from feddg_bench.engine.execute import execute_remotely
from feddg_bench.engine.jobs import Job, Outcome
from feddg_bench.store import documents
from feddg_bench.system.files import refresh

_FAILURES_IN_A_ROW = 3


class Receipt(BaseModel):
    node: str = ""
    outcomes: list[Outcome] = []
    complete: bool = False
    """False if the task died. It then died in the first job that has no outcome."""


def read_receipt(logs: Path, task: str) -> Receipt:
    refresh(logs)
    return documents.read_or_none(_receipt_file(logs, task), Receipt) or Receipt()


def _receipt_file(logs: Path, task: str) -> Path:
    return logs / f"{task}_receipt.json"


class Task(submitit.helpers.Checkpointable):
    """On preemption or time-out, submitit requeues the same call, which resumes from the store."""

    def __call__(self, logs: Path, jobs: list[str]) -> None:
        task = submitit.JobEnvironment().job_id
        receipt, failures = read_receipt(logs, task), 0
        receipt.node = os.environ.get("SLURMD_NODENAME", "")
        for job in jobs[len(receipt.outcomes) :]:
            outcome = Outcome.model_validate_json(execute_remotely(job))
            receipt.outcomes.append(outcome)
            _write(logs, task, receipt)
            failures = failures + 1 if outcome.state == "failed" and outcome.retry else 0
            # The launcher gives the rest to another task. After a CUDA error, this process is of no use.
            on_cuda = Job.model_validate_json(job).device == "cuda"
            if failures >= _FAILURES_IN_A_ROW or (failures and on_cuda):
                break
        receipt.complete = True
        _write(logs, task, receipt)


def _write(logs: Path, task: str, receipt: Receipt) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the launcher goes by the store.
        documents.write(_receipt_file(logs, task), receipt)
