"""What the workers' hardware decides: the device, and the preset if the user names none."""

from feddg_bench.config.study import PAPER_SUITES, Resources, Study
from feddg_bench.data.names import key
from feddg_bench.engine.devices import choose_device, require_usable
from feddg_bench.engine.gpus import survey
from feddg_bench.errors import InputError, unknown
from feddg_bench.system.support import require_supported_system

_LAUNCHERS = ("local", "ray", "slurm")
_MAX_THREADS = 1024


def worker_device(resources: Resources) -> str:
    """Check the resources, and name the device that workers will use."""
    require_supported_system()
    if resources.launcher not in _LAUNCHERS:
        raise unknown("launcher", resources.launcher, _LAUNCHERS)
    if resources.threads < 1 or (resources.jobs is not None and resources.jobs < 1):
        raise InputError("--jobs and --threads must be at least 1.")
    if resources.threads > _MAX_THREADS:
        raise InputError(f"--threads {resources.threads} is above the limit of {_MAX_THREADS:,}.")
    device = resources.device.strip().lower()
    if resources.launcher == "local":
        device = choose_device(device).type if device == "auto" else device
        if device.startswith("cuda"):
            survey(device)
        else:
            require_usable(choose_device(device))
        return device
    # Workers are elsewhere, so a login node's own hardware says nothing.
    if device not in ("auto", "cpu", "cuda"):
        raise unknown(f"device for {resources.launcher}:", device, ("auto", "cpu", "cuda"))
    if device == "cpu" and resources.gpus_per_run:
        raise InputError("--device cpu and --gpus-per-run contradict each other. Drop one.")
    if device == "cpu" and (option := resources.slurm_gpu_option):
        raise InputError(f"--device cpu and --slurm {option} contradict each other. Drop one.")
    return "cuda" if device == "cuda" or resources.gpus_per_run or resources.slurm_gpu_option else "cpu"


def choose_preset(study: Study, dataset: str, device: str) -> tuple[str, str]:
    """The preset's name, and a few words on why if the user named none."""
    if study.preset:
        return study.preset.strip().lower(), ""
    if key(dataset) == "digits":
        return "demo", ""
    if device == "cpu" and (study.suite or "").lower() in (*PAPER_SUITES, "all"):
        raise InputError(
            f"{study.suite} reproduces a paper, whose preset needs a GPU, and the workers have none. Add"
            " --preset cpu for a smaller protocol that can't be compared with the paper's, or --preset paper"
            " to train it here all the same."
        )
    if device == "cpu":
        return "cpu", " (the workers have no GPU)"
    return "paper", " (the workers have a GPU)"
