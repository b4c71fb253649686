import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddg_bench import InputError
from feddg_bench.config.layers import preset_settings
from feddg_bench.config.study import Resources
from feddg_bench.engine.execute import execute_remotely
from feddg_bench.engine.gpus import Gpu
from feddg_bench.engine.jobs import Outcome
from feddg_bench.launch import slurm
from feddg_bench.launch.local import worker_devices
from feddg_bench.launch.needs import run_seconds
from feddg_bench.study.resources import worker_device
from feddg_bench.system import allocation
from helpers import open_run


def test_a_worker_without_the_shared_file_system_says_so(tiny):
    outcome = Outcome.model_validate_json(execute_remotely(open_run("fedavg", tiny).job.model_dump_json()))
    assert outcome.state == "failed" and "shared file system" in outcome.reason


@pytest.fixture
def big_node(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12))
    monkeypatch.setattr(allocation, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(allocation, "_CGROUPS", Path("cgroup"))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/job/step",
            "cgroup/job/cpu.max": "200000 100000",
            "cgroup/job/step/cpu.max": "max 100000",
        },
        {
            "membership": "4:cpu,cpuacct:/job",
            "cgroup/cpu/job/cpu.cfs_quota_us": "250000",
            "cgroup/cpu/job/cpu.cfs_period_us": "100000",
        },
        {"membership": "0::/job", "cgroup/job/memory.max": "4000000000"},
        {"SLURM_CPUS_PER_TASK": "2"},
    ],
)
def test_workers_stay_inside_a_small_allocation_on_a_big_node(tiny, big_node, monkeypatch, files):
    jobs = [open_run("fedavg", tiny).job] * 500
    assert (
        len(worker_devices(jobs, Resources())) == 128
        and len(worker_devices(jobs, Resources(threads=4))) == 32
    )
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv(name, text) if name.isupper() else Path(name).write_text(text)
    assert worker_devices(jobs, Resources()) == ["cpu", "cpu"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="This system has no CPU affinity.")
def test_a_real_affinity_mask_is_honoured():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert allocation.cores() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.fixture
def gpus(tiny, big_node):
    """Deal workers over GPUs with so many free gigabytes."""
    jobs = [open_run("fedavg", tiny).job.model_copy(update={"device": "cuda"})] * 50

    def deal(*free, exclusive=(), **resources):
        found = [
            Gpu(name=f"cuda:{index}", free_bytes=size * 10**9, exclusive=index in exclusive)
            for index, size in enumerate(free)
        ]
        return "".join(name[-1] for name in worker_devices(jobs, Resources(**resources), found))

    return deal


def test_jobs_spread_over_the_gpus_by_their_free_memory(gpus):
    assert gpus(80, 80) == "01010101" and gpus(80, 80, jobs=3) == "010"
    assert gpus(5, 80, 1) == "10111"
    assert gpus(1, 2) == "1"


def test_an_exclusive_gpu_gets_one_job(gpus):
    assert gpus(80, 80, exclusive=[0]) == "01111" and gpus(80, 80, exclusive=[0], jobs=7) == "0111111"
    assert gpus(80, 80, exclusive=[0, 1], jobs=5) == "01"


def test_features_count_once_for_a_machine_and_in_each_slurm_task(tiny, big_node, monkeypatch):
    small = open_run("fedavg", tiny, {"train": "head"}).job
    large = small.model_copy(update={"features": small.features.model_copy(update={"width": 12_000_000})})
    assert round(large.feature_bytes / 1e9) == 5
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20 * 10**9))
    assert [len(worker_devices([job] * 50, Resources())) for job in (small, large)] == [8, 6]
    memory = [int(slurm.sbatch_parameters([job], Resources())["mem"][:-1]) for job in (small, large)]
    assert memory[1] - memory[0] > 5000


@given(st.lists(st.sampled_from([0.5, 3, 50, 9000]), max_size=60), st.none() | st.integers(1, 9))
def test_packing_keeps_every_job_and_never_joins_long_ones(seconds, at_once):
    packs = slurm.pack(range(len(seconds)), seconds, at_once)
    assert [job for jobs in packs for job in jobs] == list(range(len(seconds)))
    assert all(len(jobs) == 1 or sum(seconds[job] for job in jobs) <= 120 for jobs in packs)


def test_how_many_tasks_a_sweep_makes(tiny):
    def tasks(count, seconds, at_once=None):
        return len(slurm.pack(range(count), [seconds] * count, at_once))

    assert (tasks(10_000, 3), tasks(10_000, 9000), tasks(84, 9000)) == (250, 1000, 84)
    assert (tasks(12, 3), tasks(12, 3, at_once=4)) == (1, 4)
    job = open_run("fedavg", tiny).job
    paper = job.spec.model_copy(update={"settings": preset_settings("paper")})
    assert run_seconds(job) < 1 and run_seconds(job.model_copy(update={"spec": paper})) > 120


def test_slurm_options_reach_the_batch_script(tiny):
    jobs = [open_run("fedavg", tiny).job]
    asked = Resources(
        partition="gpu long", minutes=30, gpus_per_run=1, threads=4, memory_gb=12, slurm={"--account": "a; b"}
    )
    script = slurm.submitit.slurm.slurm._make_sbatch_string(
        "true", "logs", **slurm.sbatch_parameters(jobs, asked)
    )
    for option in (
        "partition='gpu long'",
        "time=30",
        "gres=gpu:1",
        "cpus-per-task=4",
        "mem=12000M",
        "account='a; b'",
        "requeue",
    ):
        assert f"#SBATCH --{option}\n" in script
    with pytest.raises(InputError, match="whole GPUs"):
        slurm.sbatch_parameters(jobs, Resources(gpus_per_run=0.5))


def test_a_cuda_job_asks_for_more_memory(tiny):
    job = open_run("fedavg", tiny).job
    cpu, cuda = (
        int(slurm.sbatch_parameters([job.model_copy(update={"device": device})], Resources())["mem"][:-1])
        for device in ("cpu", "cuda")
    )
    assert cpu < 3000 and cuda > 8000


@pytest.mark.parametrize(
    "option", [{"gres": "gpu:a100:1"}, {"--gpus-per-task": "1"}, {"gres": "tmp:9G,gpu:2"}]
)
def test_gpus_that_are_asked_of_slurm_are_trained_on(tiny, option):
    asked = Resources(launcher="slurm", slurm=option)
    assert worker_device(asked) == "cuda"
    job = open_run("fedavg", tiny).job.model_copy(update={"device": "cuda"})
    assert "gres" not in slurm.sbatch_parameters([job], asked)
    with pytest.raises(InputError, match="contradict"):
        worker_device(Resources(launcher="slurm", slurm=option, device="cpu"))


def test_another_kind_of_gres_is_no_gpu_and_displaces_none(tiny):
    assert worker_device(Resources(launcher="slurm", slurm={"gres": "tmp:9G"})) == "cpu"
    asked = Resources(launcher="slurm", slurm={"gres": "tmp:9G"}, gpus_per_run=1)
    further = slurm.sbatch_parameters([open_run("fedavg", tiny).job], asked)["additional_parameters"]
    assert further["gres"] == "gpu:1,tmp:9G"
