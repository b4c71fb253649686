"""The device check: whether every part and path computes on a device what it does on the CPU, and repeats."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from feddg_bench.config.plugins import describe
from feddg_bench.config.recipe import DEFAULT_METHOD
from feddg_bench.config.registry import Registry
from feddg_bench.config.study import Resources
from feddg_bench.engine.devices import choose_device, choose_precision
from feddg_bench.engine.gpus import survey
from feddg_bench.hooks.parts import Backbone, Method, Part
from feddg_bench.launch.training import train
from feddg_bench.study.plan import plan
from feddg_bench.testing.tiny import Sandbox, Trained, tiny_settings, train_afresh

log = logging.getLogger(__name__)

TOLERANCE = 0.02
"""Rounding gives about 1e-6, and more where it tips a ReLU or a ranking. A wrong kernel gives about 1."""
BF16_TOLERANCE = 0.25
"""bf16 keeps three digits, which moves these tiny runs by about 0.03 on a CPU."""

# A low rate, so that rounding errors don't grow from step to step.
_SETTINGS = tiny_settings([]) | {"augmentation": "paper", "lr": 0.01, "precision": "fp32"}
_VIT = {"backbone": "test_vit", "image_size": 32}
_NETWORKS = {"a ViT": _VIT, "LoRA": _VIT | {"train": "lora"}, "features": {"train": "adapter", "views": 2}}


class Finding(NamedTuple):
    subject: str
    difference: float | None
    """From the reference, as a share of what training changed there."""
    problem: str = ""


def check_workers(sandbox: Sandbox, device: str) -> Iterator[Finding]:
    """Train in several processes, and on every GPU. This comes before our own process takes hold of one."""
    gpus = survey(device) if device.startswith("cuda") else []
    yield from (Finding(gpu.name, None, f"can't be checked. {gpu.problem}") for gpu in gpus if gpu.problem)
    yield _guarded("workers", partial(_check_workers, sandbox, device, max(2, len(gpus))))


def check_parts(sandbox: Sandbox, device: str) -> Iterator[Finding]:
    for name, part in sorted(Registry(sandbox.plugins).parts.items()):
        if _needs_text(part) and not find_spec("open_clip"):
            log.warning(f"{name} is left out, as open_clip is not installed.")
            continue
        yield _guarded(name, partial(_check_part, sandbox, part, device))


def check_paths(sandbox: Sandbox, device: str) -> Iterator[Finding]:
    """Try one case of each other path that real runs take."""
    for name, changes in _NETWORKS.items():
        yield _guarded(name, partial(_check_recipe, sandbox, DEFAULT_METHOD, _SETTINGS | changes, device))
    yield _guarded("prefetching", partial(_check_prefetching, sandbox, device))
    if device == "cpu" or choose_precision("auto", choose_device(device)) == "bf16":
        yield _guarded("bf16", partial(_check_bf16, sandbox, device))
    yield _guarded("--compile", partial(_check_compiled, sandbox, device))


_Result = tuple[float | None, str]


def _guarded(subject: str, check: Callable[[], _Result]) -> Finding:
    try:
        return Finding(subject, *check())
    except Exception as error:
        return Finding(subject, None, f"fails. {describe(error)}")


def _needs_text(part: type[Part]) -> bool:
    return issubclass(part, Method) and part.needs_text


def _check_part(sandbox: Sandbox, part: type[Part], device: str) -> _Result:
    settings = tiny_settings([part]) | _SETTINGS | (sandbox.clip_settings() if _needs_text(part) else {})
    if issubclass(part, Backbone):
        return _check_recipe(sandbox, DEFAULT_METHOD, settings | {"backbone": part.name}, device)
    return _check_recipe(sandbox, part.name, settings, device)


def _check_recipe(sandbox: Sandbox, recipe: str, settings: Mapping[str, Any], device: str) -> _Result:
    with _plain_cpu_kernels():
        reference = train_afresh(sandbox.job(recipe, settings, "cpu"))
    with _comparable_with_the_cpu(device):
        difference = _difference(train_afresh(sandbox.job(recipe, settings, device)), reference)
    if not difference <= TOLERANCE:
        return difference, "differs from the reference on the CPU."

    job = sandbox.job(recipe, {**settings, "precision": "auto"}, device)
    expected = _outcome(train_afresh(job))
    if _outcome(train_afresh(job)) != expected:
        return difference, "does not repeat bit for bit."
    if _outcome(train_afresh(job, pausing=True)) != expected:
        return difference, "does not resume bit for bit."
    return difference, ""


def _check_workers(sandbox: Sandbox, device: str, workers: int) -> _Result:
    resources = Resources(device=device, jobs=workers)
    planned = plan(sandbox.study(DEFAULT_METHOD, _SETTINGS).replace(seeds=list(range(workers))), resources)
    if failures := train(planned, resources)[1]:
        return None, f"fails. {failures[0].reason}"
    records = [job.folder.record() for job in planned.jobs]
    references = [train_afresh(job.model_copy(update={"device": "cpu"})).record for job in planned.jobs]
    theirs, ours = (
        torch.tensor([client.global_loss for record in own if record for client in record.rounds[-1].clients])
        for own in (records, references)
    )
    difference = float((theirs - ours).norm() / ours.norm())
    return difference, "" if difference <= TOLERANCE else "differs from the reference on the CPU."


def _check_prefetching(sandbox: Sandbox, device: str) -> _Result:
    """Read the images on threads and through pinned memory, as a set that is too large for a GPU is."""
    job = sandbox.job(DEFAULT_METHOD, _SETTINGS, device)
    from_files = job.model_copy(update={"data": job.data.model_copy(update={"pixels": None})})
    is_same = _outcome(train_afresh(from_files)) == _outcome(train_afresh(job))
    return None, "" if is_same else "changes the result."


def _check_bf16(sandbox: Sandbox, device: str) -> _Result:
    jobs = (sandbox.job(DEFAULT_METHOD, _SETTINGS | {"precision": each}, device) for each in ("bf16", "fp32"))
    difference = _difference(*map(train_afresh, jobs))
    return difference, "" if difference <= BF16_TOLERANCE else "is far from fp32."


def _check_compiled(sandbox: Sandbox, device: str) -> _Result:
    job = sandbox.job(DEFAULT_METHOD, _SETTINGS, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        first, second = (train_afresh(job.model_copy(update={"compile": True})) for _ in range(2))
        difference = _difference(first, train_afresh(job))
    if not difference <= TOLERANCE:
        return difference, "differs from the uncompiled run."
    return difference, "" if _outcome(first) == _outcome(second) else "does not repeat bit for bit."


def _outcome(trained: Trained) -> object:
    return trained.training(), trained.target_scores()


def _difference(tried: Trained, reference: Trained) -> float:
    """Find the largest relative error: in the move of the weights or statistics, or a stage's logits."""

    def outputs(trained: Trained) -> list[Tensor]:
        moves = {name: (trained.last[name] - start).flatten() for name, start in trained.initial.items()}
        # Apart, because the statistics move so far that they would hide the weights.
        statistics = [move for name, move in moves.items() if ".running_" in name]
        weights = [
            move for name, move in moves.items() if ".running_" not in name and move.is_floating_point()
        ]
        losses = torch.tensor([client.global_loss for client in trained.record.rounds[0].clients])
        moved = [torch.cat(group) for group in (weights, statistics) if group]
        return [*(moved or [losses]), *trained.stage_logits]  # An untrained model has only its losses.

    pairs = zip(outputs(tried), outputs(reference), strict=True)
    return max(float((ours - right).norm() / right.norm().clamp(min=1e-12)) for ours, right in pairs)


@contextmanager
def _plain_cpu_kernels() -> Iterator[None]:
    """Do without oneDNN, so that a CPU too is compared with a second implementation."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        yield


@contextmanager
def _comparable_with_the_cpu(device: str) -> Iterator[None]:
    """Give an accelerator the CPU's random numbers, and full float32 in place of TF32."""
    with ExitStack() as stack:
        if device != "cpu":
            stack.enter_context(DrawsOnTheCPU())
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


class DrawsOnTheCPU(TorchDispatchMode):
    """Runs each random operation on the CPU, and moves its result to where it was asked for."""

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        home = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        cpu_args, cpu_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        drawn = operation(
            *cpu_args, **cpu_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        )
        if cpu_args and drawn is cpu_args[0]:
            return args[0].copy_(drawn)
        return tree_map_only(Tensor, lambda tensor: tensor.to(home), drawn)
