"""The same FedAvg sweep on real PACS images, by several contenders in turn, on the CPU.

pip install --target .venv/flower "flwr[simulation]"
python benchmarks/speed --data ~/data --flower .venv/flower

ResNet-18 at 224 pixels, batch 16, all layers. Each round is one epoch, and scores the local and merged
models on validation images; each run ends by scoring the target. Times include start-up and, for this
harness, building its cache and writing its reports.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch

from feddg_bench.data.sources import list_images
from feddg_bench.engine.devices import choose_precision
from feddg_bench.launch.ray import kept_local
from feddg_bench.system import allocation

HERE = Path(__file__).absolute().parent


def sample(data: Path | None, folder: Path, images: int) -> list[str]:
    """Link `images` training images of each domain, and a ninth as many for validation, as PACS has."""
    listing = list_images("pacs", data, folder / "cache")
    domains = sorted({item.domain for item in listing.items})
    for domain in domains:
        own = [item for item in listing.items if item.domain == domain]
        count = images + max(2, images // 9)
        for number, index in enumerate(torch.randperm(len(own), generator=torch.manual_seed(0))[:count]):
            item, split = own[index], "train" if number < images else "val"
            link = folder / "images" / domain / split / item.label / Path(item.path).name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(item.path)
    # Under their own names the folders would be taken for PACS, and split anew.
    return [
        (folder / "images" / domain).rename(folder / "images" / f"sampled-{domain}").name
        for domain in domains
    ]


def harness(images: Path, rounds: int, targets: list[str], precision: str) -> list[object]:
    flags = ["--methods=stopwatch", "--preset=paper", "--seeds=0", "--device=cpu", "--cache=cache"]
    flags += [f"--plugin={HERE / 'stopwatch.py'}", f"--dataset={images}", f"--targets={','.join(targets)}"]
    settings = f"rounds={rounds} local_epochs=1 pretrained=false track_target=false precision={precision}"
    return ["-m", "feddg_bench", "run", *flags, *(f"--set={setting}" for setting in settings.split())]


def timed(commands: list[list[object]], environment: dict[str, str]) -> tuple[float, float, str]:
    """Run the commands at once. Return the seconds, their processes' peak memory, and their output."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("a+") as log:
        options = {"cwd": scratch, "env": os.environ | environment, "stdout": log, "stderr": log}
        started, peak = time.perf_counter(), 0
        processes = [psutil.Popen([sys.executable, *map(str, command)], **options) for command in commands]
        while running := [process for process in processes if process.poll() is None]:
            with contextlib.suppress(psutil.Error):
                family = [member for process in running for member in [process, *process.children(True)]]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                running[0].wait(2)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if any(process.returncode for process in processes):
        sys.exit(f"{commands[0]} failed:\n{output[-3000:]}")
    return seconds, peak, output


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder that holds PACS")
    parser.add_argument(
        "--flower", type=Path, help="the folder that Flower is installed in; without it, Flower is left out"
    )
    parser.add_argument("--images", type=int, default=320, help="training images a client, a multiple of 16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--targets", type=int, default=2, choices=range(1, 5))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    default = choose_precision("auto", torch.device("cpu"))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        targets = sample(given.data, folder, given.images)[: given.targets]
        jobs = min(allocation.cores(), len(targets))
        work = [folder / "images", given.rounds, *targets]
        contenders = {"Plain baseline, fp32": ([[HERE / "plain.py", *work]], {})}
        if given.flower:
            offline = kept_local(folder) | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
            paths = {"PYTHONPATH": f"{given.flower.absolute()}{os.pathsep}{HERE}"}
            contenders["Flower, fp32"] = ([[HERE / "flower.py", *work]], offline | paths)
        for precision in dict.fromkeys(["fp32", default]):
            contenders[f"This harness, {precision}"] = (
                [harness(work[0], given.rounds, targets, precision)],
                {},
            )
            bare = [HERE / "bare.py", precision, given.images // 16]
            contenders[f"Bare step, {precision}"] = ([bare] * jobs, {})

        trained = len(targets) * given.rounds * 3 * (given.images // 16 * 16)
        results: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for name in list(contenders) * given.repeats:
            seconds, peak, output = timed(*contenders[name])
            rate = sum(map(float, output.split())) if name.startswith("Bare") else trained / seconds
            results[name].append((rate, peak))
            if spent := re.findall(r"trained for (\S+)", output):
                results[f"{name}, while training"].append((jobs * trained / sum(map(float, spent)), peak))
            print(f"{name}: {rate:.1f} images/s", file=sys.stderr)

    print(
        f"{allocation.cores()} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}."
    )
    print(
        f"The harness's default here is {default}. Medians of {given.repeats}, {trained:,} training images"
        " each.\n"
    )
    print("| Contender | Images/s | Range | Ratio | Peak memory |\n|---|--:|--:|--:|--:|")
    baseline = statistics.median(rate for rate, _ in results["Plain baseline, fp32"])
    for name, measured in results.items():
        rates, peaks = zip(*measured, strict=True)
        median, spread = statistics.median(rates), f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / baseline:.2f} | {max(peaks) / 1e9:.1f} GB |")


main()
