"""What NVIDIA's driver says of this machine, whether or not PyTorch can use it."""

import os
import shutil
import subprocess


def _query(fields: str) -> subprocess.CompletedProcess[str] | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def installed_gpu() -> str:
    """Describe a GPU and its driver. Empty if there is none, or if the user has hidden all."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or not (answer := _query("name,driver_version")):
        return ""
    first = answer.stdout.strip().partition("\n")[0]
    if answer.returncode:  # A login node often has the program and no GPU.
        return first if "version mismatch" in first else ""
    return first.replace(", ", " with driver ")


def is_exclusive(uuid: str) -> bool:
    """Tell whether a GPU serves only one process at a time."""
    answer = _query("uuid,compute_mode")
    return bool(answer and any(uuid in line and "Exclusive" in line for line in answer.stdout.splitlines()))
