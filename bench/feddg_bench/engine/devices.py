"""Choosing a device and a precision, and setting the process up for repeatable speed."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any, cast

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from feddg_bench.errors import InputError, unknown
from feddg_bench.store.records import Environment
from feddg_bench.system import nvidia

_installed_version = cache(version)  # Reading one takes as long as a tiny round.


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if (
        name.partition(":")[0] in ("auto", "cuda")
        and not available["cuda"]
        and (gpu := nvidia.installed_gpu())
    ):
        raise InputError(
            f"This machine has a GPU ({gpu}), and torch {torch.__version__} can't use it. {_install_advice()}"
        )
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, _, index = name.partition(":")
    if kind not in available or (index and not (kind == "cuda" and index.isdigit())):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    if not available[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise InputError(f"PyTorch sees no device '{name}' here. Use --device cpu, or check the GPU driver.")
    return torch.device("cuda", int(index or 0)) if kind == "cuda" else torch.device(kind)


def _install_advice() -> str:
    # CUDA 13 needs driver 580, and has no code for a V100. PyTorch's build for 12.6 serves both cases.
    build = "cu126" if int((torch.version.cuda or "0").partition(".")[0]) >= 13 else "auto"
    return (
        "To train on the CPU, add --device cpu. To install a torch that fits, run:\n  python -m pip install"
        f" uv && python -m uv pip install --reinstall --torch-backend {build} torch torchvision"
    )


def choose_precision(setting: str, device: torch.device) -> str:
    """Resolve `auto`. Emulated bf16 is far slower than fp32, so it is taken only from hardware."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "bf16" if native else "fp32"


def describe(device: torch.device, precision: str, compiled: bool) -> Environment:
    kind = device.type
    if kind == "cuda":
        kind = f"cuda ({torch.cuda.get_device_name(device)})"
    elif kind == "cpu":
        kind = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    versions = {
        name: _installed_version(name) for name in ("feddg-bench", "torch", "timm", "numpy", "pillow")
    }
    versions["python"] = platform.python_version()
    return Environment(
        versions=versions,
        device=kind,
        threads=torch.get_num_threads(),
        precision=precision,
        compiled=compiled,
    )


def hardware(device: torch.device) -> str:
    """Describe the machine, and the GPU if that is the device."""
    text = f"{platform.platform()}, {psutil.cpu_count()} CPUs, {psutil.virtual_memory().total / 1e9:.0f} GB"
    if device.type != "cuda":
        return text
    free, total = torch.cuda.mem_get_info(device)
    return (
        f"{text}. CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, {free / 1e9:.0f} of"
        f" {total / 1e9:.0f} GB free on the GPU"
    )


def require_usable(device: torch.device) -> None:
    """Run one kernel: PyTorch also lists GPUs that its build has no code for."""
    try:
        (torch.ones(2, device=device) * 2).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "busy or unavailable" in cause:
            advice = "Another process holds it. If that is your own Python session, give jobs=1."
        elif "out of memory" in cause:
            advice = "Other processes fill its memory, as `nvidia-smi` shows."
        elif "no kernel image" in cause or "driver" in cause:
            advice = _install_advice()
        else:
            advice = "Check it with `nvidia-smi`, or use --device cpu."
        raise InputError(
            f"torch {torch.__version__} can't run a kernel on {device}: {cause}. {advice}"
        ) from error


@contextmanager
def configured(device: torch.device, threads: int) -> Iterator[None]:
    """Set PyTorch up for a training, and afterwards leave it as the caller had it."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        keep_freed_memory()
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(repeatable_kernels())
        yield


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Choose GPU kernels that repeat bit for bit. An operation that has none warns, and still runs."""
    cudnn, deterministic = torch.backends.cudnn, cast(Any, torch.utils).deterministic
    before = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    tuning, filling = cudnn.benchmark, deterministic.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)  # This switches the compiler too.
    # Filling each new tensor would be a kernel more for every one of them.
    cudnn.benchmark = deterministic.fill_uninitialized_memory = False
    try:
        # The fused attention kernels' gradients repeat only in the mode that makes other operations fail.
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=only_warned)
        cudnn.benchmark, deterministic.fill_uninitialized_memory = tuning, filling


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which would have to zero it again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
