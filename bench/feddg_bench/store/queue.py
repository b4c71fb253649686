"""Whether anything is still going to run a training that was asked for."""

import contextlib
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from feddg_bench.errors import RunError
from feddg_bench.store.runs import is_held

SLURM_JOB_NAME = "feddg-bench"


@contextlib.contextmanager
def live_command(results: Path) -> Iterator[str]:
    """A name that `is_live` accepts until this command ends, however it ends."""
    name = uuid.uuid4().hex
    file = _command_file(results, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(file):
            yield name
    finally:
        file.unlink(missing_ok=True)


def is_live(results: Path, command: str) -> bool:
    return is_held(_command_file(results, command))


def _command_file(results: Path, command: str) -> Path:
    return results / "commands" / f"{Path(command).name}.lock"


def slurm_queue() -> dict[str, str]:
    """Our jobs that are waiting or running, each with its state and Slurm's reason for it."""
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--all", f"--name={SLURM_JOB_NAME}", "--format=%i %T %r"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise RunError(f"squeue failed: {answer.stderr.strip()}")
    return dict(line.removesuffix(" None").split(" ", 1) for line in answer.stdout.splitlines())
