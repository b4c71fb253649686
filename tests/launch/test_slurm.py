"""Against a real Slurm: tests/with_slurm.sh .venv/bin/pytest -m slow tests/launch/test_slurm.py"""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddg_bench.store.queue import slurm_queue
from helpers import flags, outcomes, start, train, wait_for, write_plugin

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("FEDDG_BENCH_TEST_SLURM"), reason="Run it through with_slurm.sh."),
]

HELD = """
import feddg_methods.algorithms.fedsr

class Held(feddg_methods.algorithms.fedsr.FedSR):
    def finish(self, model, client):
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
        with open("trained", "a") as log:
            print(client.round, client.index, file=log)
        while client.round == 1 and Path("hold").exists() and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"held-{job}").touch()
            time.sleep(0.1)
"""

FAILS_ON_NODE_TWO = """
class Picky(Method):
    def finish(self, model, client):
        if os.environ.get("SLURMD_NODENAME") == "two":
            raise RuntimeError("uncorrectable ECC error")
"""

# Slurm enforces MaxSubmitJobs only with an accounting database. This gives its answer for a limit of 2.
QUOTA = """#!/bin/bash
last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "${{@: -1}}")
if (( last < 3 && $(squeue --noheader --array | wc -l) + last + 1 > 2 )); then
    echo "sbatch: error: AssocMaxSubmitJobLimit" >&2
    echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" \\
        "(job submit limit, user's size and/or time limits)" >&2
    exit 1
fi
exec {sbatch} "$@"
"""


def test_requeued_jobs_resume_and_nothing_is_queued_twice(tiny, bench):
    plugin = write_plugin(HELD)
    command = [
        "run",
        "--methods",
        "held+ga+tent",
        "--plugin",
        plugin,
        *flags(tiny),
        "--targets",
        "d",
        "--seeds",
        "0-2",
    ]
    command += ["--launcher", "slurm", "--partition", "short", "--minutes", "20", "--jobs", "3"]
    Path("hold").touch()
    first = start(*command)
    wait_for(lambda: len(list(Path().glob("held-*"))) == 2, first)
    status = bench("status").out
    assert "2 running, 1 queued" in status and "PENDING" in status

    # The jobs outlive the command, and the same command then only waits for them.
    first.terminate()
    first.wait()
    second = start(*command)
    wait_for(lambda: "Logs are in" in second.stderr.readline(), second)
    assert len(slurm_queue()) == 3

    preempted, timed_out = (file.name.removeprefix("held-") for file in Path().glob("held-*"))
    subprocess.run(["scontrol", "requeue", preempted], check=True)
    subprocess.run(["scancel", "--signal=USR2", timed_out], check=True)  # Slurm's warning of the time limit.
    wait_for(lambda: len(list(Path().glob("held-*"))) == 3, second)
    wait_for(lambda: Path("trained").read_text().count("2 2") == 2, second)
    Path("hold").unlink()
    printed, messages = second.communicate()
    assert second.returncode == 0 and "missing" not in printed and "as Slurm job" not in messages, messages

    trained = Path("trained").read_text().splitlines()
    assert (trained.count("0 0"), trained.count("1 0")) == (3, 5)
    train("held+ga", tiny, seeds="0-2", plugins=plugin, results="local")
    assert outcomes("results/runs") == outcomes("local")


def test_packed_runs_get_past_the_limits_and_a_broken_node_from_inside_an_allocation(
    tiny, bench, no_plots, monkeypatch
):
    plugin, wrapper = write_plugin(FAILS_ON_NODE_TWO), Path("bin/sbatch").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(QUOTA.format(sbatch=shutil.which("sbatch")))
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
    # A job that inherits these fails in srun.
    for name, value in {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "100", "SLURM_NTASKS": "8"}.items():
        monkeypatch.setenv(name, value)
    where = ["--targets", "d", "--seeds", "0-7", "--launcher", "slurm", "--jobs", "4"]
    messages = bench("run", "--methods", "picky", "--plugin", plugin, *flags(tiny), *where).err

    # Four tasks of two runs are more than MaxArraySize, and more than the quota.
    assert re.search(r"Submitted \d.* as", messages)[0] == "Submitted 4 training(s) in 2 task(s) as"
    assert "AssocMaxSubmitJobLimit" in messages and "failed on two, and will be tried again" in messages
    assert any("--exclude=two" in script.read_text() for script in Path("results/runs/slurm").glob("*.sh"))
    train("picky", tiny, seeds="0-7", plugins=plugin, results="local")
    assert outcomes("results/runs") == outcomes("local")


def test_cancelled_jobs_are_not_submitted_again(tiny, bench, no_plots, monkeypatch):
    def cancel(seconds):
        subprocess.run(["scancel", "--name", "feddg-bench"], check=True)

    monkeypatch.setattr(
        "feddg_bench.launch.slurm.time", SimpleNamespace(sleep=cancel, monotonic=time.monotonic)
    )
    where = ["--targets", "d", "--launcher", "slurm", "--jobs", "2", "--slurm", "begin=now+600"]
    messages = bench("run", "--methods", "fedavg", *flags(tiny), *where, expect=1).err
    assert messages.count("as Slurm job") == 1 and messages.count("was cancelled") == 3, messages


def test_a_refused_submission_names_its_cause(tiny, bench):
    message = bench(
        "run", "--methods", "fedavg", *flags(tiny), "--launcher", "slurm", "--partition", "nope", expect=2
    ).err
    assert "invalid partition" in message.lower()


# --clusters needs an accounting database. These act as if ours were called far, and the default were another.
FAR_CLUSTER = """#!/bin/bash
arguments=()
for word in "$@"; do [[ $word == --clusters=far ]] && asked=1 || arguments+=("$word"); done
[[ $asked ]] || exit 0
case $(basename "$0") in
    squeue) echo "CLUSTER: far" ;;
    sbatch) sed -i /--clusters/d "${{arguments[-1]}}" ;;
esac
exec {real} "${{arguments[@]}}"
"""

NOTES_ITS_JOB = """
import subprocess

class Noting(Method):
    def finish(self, model, client):
        job = os.environ["SLURM_JOB_ID"]
        shown = subprocess.check_output(["scontrol", "show", "job", job], text=True)
        Path("job").write_text(shown)
        while Path("hold").exists():
            time.sleep(0.1)
"""


def test_flags_beat_the_users_variables_and_jobs_are_found_on_their_cluster(tiny, bench, monkeypatch):
    Path("bin").mkdir()
    for name in ("sbatch", "squeue"):
        Path("bin", name).write_text(FAR_CLUSTER.format(real=shutil.which(name)))
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    variables = {
        "SBATCH_PARTITION": "nope",
        "SBATCH_TIMELIMIT": "7",
        "SBATCH_JOB_NAME": "other",
        "SBATCH_MEM_PER_CPU": "100",
        "SBATCH_ACCOUNT": "lab",
        "SBATCH_WAIT": "1",
        "SQUEUE_STATES": "FAILED",
        "SQUEUE_PARTITION": "nope",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("hold").touch()
    where = "--targets=d --seeds=0 --launcher=slurm --partition=short --minutes=20 --memory-gb=3"
    where += " --slurm=clusters=far --slurm=contiguous"
    command = start(
        "run", "--methods=noting", "--plugin", write_plugin(NOTES_ITS_JOB), *flags(tiny), *where.split()
    )
    wait_for(Path("job").exists, command)
    assert "RUNNING" in bench("status").out
    Path("hold").unlink()
    _, messages = command.communicate()
    assert command.returncode == 0 and "lost" not in messages, messages
    for words in (
        "TimeLimit=00:20:00",
        "JobName=feddg-bench",
        "MinMemoryNode=3000M",
        "Account=lab",
        "Contiguous=1",
    ):
        assert words in Path("job").read_text()
    script = next(Path("results/runs/slurm").glob("*.sh"))
    assert re.search("srun .*--cpus-per-task=1", script.read_text())
