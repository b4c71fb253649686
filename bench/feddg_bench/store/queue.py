"""Whether anything is still going to run a training that was asked for."""

import contextlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from feddg_bench.errors import RunError
from feddg_bench.store.locks import is_held
from feddg_bench.system.files import HEX, remove

SLURM_JOB_NAME = "feddg-bench"


@contextlib.contextmanager
def live_command(results: Path) -> Iterator[str]:
    """Give this command a name that `is_live` accepts until the command ends, however it ends."""
    name = uuid.uuid4().hex
    file = _command_file(results, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(file):
            yield name
    finally:
        remove(file)


def is_live(results: Path, command: str) -> bool:
    return is_held(_command_file(results, command))


def command_files(results: Path) -> list[Path]:
    """List the locks of the commands that are live, or were killed."""
    return sorted(results.glob(f"commands/{HEX * 32}.lock"))


def _command_file(results: Path, command: str) -> Path:
    return results / "commands" / f"{Path(command).name}.lock"


def slurm_queue(clusters: str = "") -> dict[str, str]:
    """List our jobs that are waiting or running, each with its state and Slurm's reason for it."""
    return {job: state.removesuffix(" None") for job, state in _squeue(clusters, "%T %r").items()}


def slurm_endings(clusters: str) -> dict[str, str]:
    """List our jobs with their states and nodes, also those that ended in the last few minutes."""
    return _squeue(clusters, "%T %N", "--states=all")


def slurm_command(program: str, clusters: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run squeue or scancel, without the user's variables for it, which would filter our jobs out."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(program.upper())}
    command = [program, *([f"--clusters={clusters}"] if clusters else []), *arguments]
    return subprocess.run(command, env=unfiltered, capture_output=True, text=True, check=False)


def _squeue(clusters: str, fields: str, *options: str) -> dict[str, str]:
    if not shutil.which("squeue"):
        return {}
    usual = "--noheader", "--array", "--all", f"--name={SLURM_JOB_NAME}", f"--format=%i {fields}"
    answer = slurm_command("squeue", clusters, *usual, *options)
    if answer.returncode:
        raise RunError(f"squeue failed: {answer.stderr.strip()}")
    # With --clusters, each cluster's jobs have a heading.
    return dict(line.split(" ", 1) for line in answer.stdout.splitlines() if line[:1].isdigit())
