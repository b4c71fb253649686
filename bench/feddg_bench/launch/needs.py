"""Guesses at a job's memory and time, made without running it."""

from collections.abc import Sequence

from feddg_bench.engine.jobs import Job
from feddg_bench.system import allocation

_RESNET_18_BYTES = 45_000_000
_CUDA_HOST_BYTES = 4_000_000_000  # CUDA's context, cuDNN, cuBLAS and pinned batches. Not measured.
_FILLING_BYTES = 1_000_000_000  # A worker may have to compute features, which takes no gradients.
_SECONDS_PER_PIXEL = 4e-6  # ResNet-18 trains on five images of 224 pixels a second, on one core.


def run_memory(job: Job) -> int:
    """Guess generously, in bytes: the libraries, a copy of the model for each participant, and a batch."""
    settings, model = job.spec.settings, _model_bytes(job)
    copies = 2 * _participants(job) + 8 if settings.train == "all" else 4
    # CLIP's file also holds its text tower, which sees no image.
    per_pixel = 600 * (model / _RESNET_18_BYTES) ** (1 if settings.has_clip else 1.5)
    batch = _FILLING_BYTES if job.features else per_pixel * settings.batch_size * settings.image_size**2
    return int(1.2e9 + model * copies + batch)


def host_memory(job: Job) -> int:
    """Guess the main memory that a job's worker takes when it is alone on a machine, in bytes."""
    return run_memory(job) + job.feature_bytes + (_CUDA_HOST_BYTES if job.device.startswith("cuda") else 0)


def workers_in_memory(jobs: Sequence[Job]) -> int:
    """Count the workers that this machine's memory holds. They share one copy of the features."""
    shared = sum({job.features: job.feature_bytes for job in jobs}.values())
    return (allocation.memory() - shared) // max(host_memory(job) - job.feature_bytes for job in jobs)


def run_seconds(job: Job) -> float:
    """Guess how long a job takes on one core. It only has to tell seconds from hours."""
    settings, data = job.spec.settings, job.spec.data
    steps = (settings.local_steps or 0) * _participants(job)
    images = steps * settings.batch_size or (settings.local_epochs or 1) * data.images
    pixels = (job.until_round or settings.rounds) * images * settings.image_size**2
    return pixels * _SECONDS_PER_PIXEL * _model_bytes(job) / _RESNET_18_BYTES


def _model_bytes(job: Job) -> int:
    return job.backbone_weights.stat().st_size if job.backbone_weights else _RESNET_18_BYTES


def _participants(job: Job) -> int:
    return job.spec.settings.clients_per_round or job.spec.federation_size
