"""Machines whose GPUs fail as their drivers' documents say, played by stand-ins."""

import fcntl
import os
from pathlib import Path

import pytest
import torch

from feddg_bench import InputError
from feddg_bench.config.study import Resources, Study
from feddg_bench.engine.devices import require_usable
from feddg_bench.launch.local import usable_gpus, worker_devices
from feddg_bench.study.caching import fill_caches
from feddg_bench.study.plan import plan
from helpers import TINY, flags

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"

# GPU 0 serves one process, from its first kernel until it ends. GPU 1 is a V100 under a torch for CUDA 13.
TWO_GPUS = f"""
import fcntl, types, torch
contexts = {{}}
def ones(count, device):
    if device.index == 1:
        raise RuntimeError({NO_KERNEL!r})
    try:
        fcntl.flock(contexts.setdefault(0, open("gpu-0", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError({BUSY!r}) from None
    return torch.zeros(count)
torch.ones = ones
torch.cuda.mem_get_info = lambda name: (80 * 10**9, 80 * 10**9)
torch.cuda.get_device_properties = lambda name: types.SimpleNamespace(uuid="ab-" + name[-1])
"""


@pytest.fixture
def nvidia_smi(monkeypatch):
    def install(output, status=0):
        Path("bin").mkdir(exist_ok=True)
        Path("bin/nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        Path("bin/nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("output", "status", "cuda", "advice"),
    [
        ("NVIDIA A100-SXM4-40GB, 550.54.15", 0, "13.0", "with driver 550.54.15"),
        ("Tesla V100-SXM2-32GB, 535.104.05", 0, "13.0", "--torch-backend cu126 torch torchvision"),
        ("NVIDIA H100, 580.65.06", 0, None, "--torch-backend auto torch torchvision"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "version mismatch"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_never_passed_over(
    nvidia_smi, bench, tiny, monkeypatch, output, status, cuda, advice
):
    nvidia_smi(output, status)
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert advice in bench("run", "--methods=fedavg", "--dataset", tiny, expect=2).err
    assert advice in bench("doctor", expect=2).err
    assert not Path("results").exists()


def test_the_cpu_is_taken_when_it_is_asked_for_or_no_gpu_is_there(nvidia_smi, tiny, monkeypatch):
    def device(name="auto"):
        study = Study(methods="fedavg", datasets=[str(tiny)], preset="demo")
        return plan(study, Resources(device=name)).jobs[0].device

    nvidia_smi("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", 9)
    assert device() == "cpu"
    nvidia_smi("NVIDIA A100, 550.54.15")
    assert device("cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device() == "cpu"


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (NO_KERNEL, "pip install"),
        (BUSY, "Another process holds it"),
        ("CUDA error: out of memory", "fill its memory"),
        ("CUDA error: uncorrectable ECC error encountered", "Check it with"),
    ],
)
def test_an_error_names_its_own_cause(monkeypatch, cause, advice):
    def ones(*_, device):
        raise RuntimeError(f"{cause}\nCUDA kernel errors might be asynchronously reported.")

    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(InputError, match=advice) as refusal:
        require_usable(torch.device("cuda", 0))
    assert cause in str(refusal.value) and ("pip install" in str(refusal.value)) == (cause == NO_KERNEL)


@pytest.fixture
def two_gpus(nvidia_smi, monkeypatch):
    """Other processes see `TWO_GPUS`. This one would fail if it touched either."""
    nvidia_smi("GPU-ab-0, Exclusive_Process\nGPU-ab-1, Default")
    Path("bin/sitecustomize.py").write_text(TWO_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda._lazy_init", lambda: pytest.fail("The command touched a GPU."))


@pytest.mark.slow
def test_the_command_leaves_an_exclusive_gpu_to_one_worker(two_gpus, tiny, logged):
    settings = TINY | {"train": "adapter"}
    jobs = plan(
        Study(methods="fedavg", datasets=[str(tiny)], preset="demo", settings=settings), Resources()
    ).jobs
    fill_caches(jobs, Resources())
    assert worker_devices(jobs, Resources(jobs=3), usable_gpus("cuda")) == ["cuda:0"]
    assert "cuda:1 is left out" in " ".join(logged) and "one process at a time" in logged[-1]
    with Path("gpu-0").open() as gpu:
        fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="Another process holds it"):
            usable_gpus("cuda")


@pytest.mark.slow
def test_the_doctor_names_a_gpu_that_it_could_not_check(two_gpus):
    from feddg_bench.testing.doctor import check_workers

    finding = next(check_workers(None, "cuda"))
    assert finding.subject == "cuda:1" and "can't be checked" in finding.problem


@pytest.mark.parametrize("suite", ["all", "Table1", "baselines", "iclr2024"])
def test_a_papers_suite_takes_no_other_preset_by_itself(bench, tiny, suite):
    message = bench("reproduce", suite, "--dataset", tiny, "--device=cpu", "--dry-run", expect=2).err
    assert "--preset cpu" in message and "--preset paper" in message


def test_it_takes_the_preset_that_is_named(bench, tiny):
    assert "Preset demo" in bench("reproduce", "table2", *flags(tiny), "--dry-run").out
