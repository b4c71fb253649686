"""Count what one training step of each method sends to a GPU. It needs no GPU and no download.

python benchmarks/operations.py [RECIPE...]

A real run is started on the CPU. As its first client is about to train, that client's model and images
move to PyTorch's meta device, whose tensors have shapes and no values. The code then takes the path that
it takes on a GPU, and a dispatch mode sees every operation.
"""

import copy
import dataclasses
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import feddg_bench
from feddg_bench import Client, Method, Network, Tensors
from feddg_bench.data.table import upload
from feddg_bench.engine.batches import ClientData

META = torch.device("meta")
STEPS = 12
FROM_ROUND_1 = ("fpl", "moon", "stablefdg")
"""These do less in round 0, so round 1 is counted."""
ALLOCATIONS = ("empty", "new_empty", "_unsafe_view")


class Counts(NamedTuple):
    operations: int
    uploads: int
    waits: int


class Counted(BaseException):
    """Ends the run with its counts. The engine would turn an Exception into a failed training."""


class OperationCounter(TorchDispatchMode):
    """Tallies operations on the meta device. Views and bare allocations launch nothing, and are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.tally: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        reads_device = any(tensor.is_meta for tensor in given)
        if not reads_device and kwargs.get("device") != META:
            return func(*args, **kwargs)

        if name == "_local_scalar_dense" or (reads_device and kwargs.get("device", META) not in (META, None)):
            self.tally["waits"] += 1
            return func(torch.ones_like(args[0], device="cpu"), *args[1:], **kwargs)
        # A kernel takes a single number as an argument. Anything else on the host must be copied first.
        on_host = [t for t in given if t.is_cpu and (t.ndim or name == "_to_copy")]
        if on_host:
            self.count_uploads(len(on_host))
        if not (func.is_view or name.startswith(ALLOCATIONS) or (on_host and name in ("_to_copy", "copy_"))):
            self.tally["operations"] += _foreach_operations(args) if name.startswith("_foreach") else 1
        # The fused optimisers work in place, so they need not run.
        return None if name.startswith(("_fused_sgd", "_fused_adam")) else func(*args, **kwargs)

    def count_uploads(self, count: int) -> None:
        """Only the harness's `upload` goes through pinned memory. Any other copy blocks the host."""
        self.tally["uploads"] += count
        if not any(frame.f_code is upload.__code__ for frame, _ in traceback.walk_stack(None)):
            self.tally["waits"] += count


class ListUploadCounter(TorchFunctionMode):
    """Tallies Python lists that become device tensors, which happens out of a dispatch mode's sight."""

    def __init__(self, counter: OperationCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            self.counter.count_uploads(sum(isinstance(index, list | np.ndarray) for index in indices))
        elif func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and result.is_meta:
            self.counter.count_uploads(not isinstance(args[-1], Tensor))
        return result


def _foreach_operations(args: Sequence[Any]) -> int:
    """Return 1 if CUDA would fuse these lists, which takes one dtype and like layouts, else their length."""
    lists = [given for given in args if isinstance(given, list) and isinstance(given[0], Tensor)]

    def layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
        return tuple(pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1)

    one_dtype = len({tensor.dtype for tensors in lists for tensor in tensors}) == 1
    alike = all(len(set(map(layout, row))) == 1 for row in zip(*lists, strict=True))
    return 1 if one_dtype and alike else len(lists[0])


@contextmanager
def counting() -> Iterator[Counter[str]]:
    with OperationCounter() as counter, ListUploadCounter(counter):
        yield counter.tally


def _move_to_meta(model: Network, client: Client, table: Any) -> Client:
    for tensor in [*model.parameters(), *model.buffers()]:
        # Swapped in place, so that the client's optimiser still holds the model's weights.
        moved = tensor.detach().to(META)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(
            tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_weight else moved
        )
    table.keep_on(META)
    received = {"start": dict(client.start), "broadcast": client.broadcast, "shared": list(client.shared)}
    received |= {"message": client.message, "memory": client.memory}
    return dataclasses.replace(
        client,
        auxiliary=client.auxiliary and copy.deepcopy(client.auxiliary).to(META),
        **tree_map_only(Tensor, lambda tensor: tensor.to(META), received),
    )


def count_step(recipe: str, settings: Mapping[str, Any], **options: Any) -> Counts:
    """Return the most that any step but a client's first takes. `options` go to `feddg_bench.run`."""
    method = built_in_methods()[re.split("[:+]", recipe)[0]]
    client_train, make_data, tables = method.client_train, ClientData.__init__, []

    def note_table(data: ClientData, table: Any, *arguments: Any, **named: Any) -> None:
        tables.append(table)
        make_data(data, table, *arguments, **named)

    def count_turn(self: Method, model: Network, client: Client) -> Tensors:
        if client.round == 0 and self.name in FROM_ROUND_1:
            return self.finish(model, client)
        client, totals = _move_to_meta(model, client, tables[-1]), []
        with ExitStack() as stack:
            # PyTorch refuses both autocast and fused optimisers on the meta device.
            stack.enter_context(mock.patch("torch.autocast", lambda *_, **__: nullcontext()))
            stack.enter_context(mock.patch("torch.optim.sgd._device_dtype_check_for_fused"))
            stack.enter_context(mock.patch.object(method, "finish"))  # It is no part of a step.
            tally = stack.enter_context(counting())
            client.optimizer.register_step_post_hook(
                lambda *_: totals.append([tally[k] for k in Counts._fields])
            )
            client_train(self, model, client)
        raise Counted(Counts(*np.diff(totals, axis=0).max(0).tolist()))

    with (
        tempfile.TemporaryDirectory() as results,
        mock.patch.object(method, "client_train", count_turn),
        mock.patch.object(ClientData, "__init__", note_table),
    ):
        try:
            chosen = {"precision": "fp32", "local_steps": STEPS, **settings}
            if method.needs_mixed_clients:
                chosen["domain_mix"] = 0.5
            feddg_bench.run(
                recipe, settings=chosen, results=results, seeds=0, device="cpu", jobs=1, **options
            )
        except Counted as counted:
            return counted.args[0]
    raise RuntimeError(f"No client of {recipe} trained.")


def built_in_methods() -> dict[str, Any]:
    """Those that run on a ResNet, less FedCCRL: torchvision's AugMix can't run on the meta device."""
    entries = entry_points(group="feddg_bench.parts")
    parts = {entry.name: entry.load() for entry in entries if entry.module.startswith("feddg_methods")}
    del parts["fedccrl"]
    return {
        name: part for name, part in sorted(parts.items()) if issubclass(part, Method) and not part.needs_text
    }


def _write_inputs(folder: Path) -> None:
    """Write four domains of noise, and a file of random ResNet-18 weights."""
    import timm

    random = np.random.default_rng(0)
    for number in range(4 * 21):
        path = folder / "images" / f"domain{number // 21}" / f"class{number % 3}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
    torch.save(timm.create_model("resnet18").state_dict(), folder / "weights.pt")


def main(recipes: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_inputs(folder)
        options = {"dataset": folder / "images", "cache": folder / "cache", "targets": "domain0"}
        print("| Method | Operations | Uploads | Waits |\n|---|--:|--:|--:|")
        for recipe in recipes or built_in_methods():
            settings: dict[str, Any] = {"weights": folder / "weights.pt"}
            if (name := re.split("[:+]", recipe)[0]) in ("ccst", "pardon"):
                # The decoder's quality changes no count.
                settings |= {f"{name}.decoder_rounds": 1, f"{name}.decoder_steps": 1}
            counts = count_step(recipe, settings, preset="paper", **options)
            print(f"| `{recipe}` | {' | '.join(f'{count:,}' for count in counts)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
