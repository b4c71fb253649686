"""Looking the GPUs over in a process that then ends, since a process holds each GPU that it has touched."""

import subprocess
import sys

import torch
from pydantic import BaseModel, TypeAdapter

from feddg_bench.engine.devices import choose_device, require_usable
from feddg_bench.errors import InputError
from feddg_bench.system import nvidia


class Gpu(BaseModel):
    name: str
    free_bytes: int = 0
    exclusive: bool = False
    """Whether it serves only one process at a time."""
    problem: str = ""


_GPUS = TypeAdapter(list[Gpu])


def survey(device: str) -> list[Gpu]:
    """Try each GPU that `cuda` or `cuda:N` stands for. Refuse if none of them works."""
    choose_device(device)
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]
    # A GPU that this process holds already may shut a second one out.
    held = [name for name in names if torch.cuda.is_initialized() and torch.cuda.memory_reserved(name)]
    gpus = [*map(_try, held), *_try_elsewhere([name for name in names if name not in held])]
    if all(gpu.problem for gpu in gpus):
        raise InputError(gpus[0].problem)
    return gpus


def _try_elsewhere(names: list[str]) -> list[Gpu]:
    if not names:
        return []
    command = [sys.executable, "-P", "-m", __name__, *names]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"exit status {answer.returncode}"
        raise InputError(f"PyTorch crashed as it tried {', '.join(names)}: {cause}. Or use --device cpu.")
    return _GPUS.validate_json(answer.stdout.splitlines()[-1])


def _try(name: str) -> Gpu:
    try:
        require_usable(torch.device(name))
    except InputError as error:
        return Gpu(name=name, problem=str(error))
    uuid = str(torch.cuda.get_device_properties(name).uuid)
    return Gpu(name=name, free_bytes=torch.cuda.mem_get_info(name)[0], exclusive=nvidia.is_exclusive(uuid))


if __name__ == "__main__":
    print(_GPUS.dump_json(list(map(_try, sys.argv[1:]))).decode())
