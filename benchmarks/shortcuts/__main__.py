"""What bf16 and the batched augmentation cost in accuracy: paired seeds of a short FedAvg run on PACS.

FEDDG_BENCH_DATA=~/data python benchmarks/shortcuts
"""

import argparse
from pathlib import Path

import pandas as pd

import feddg_bench
from feddg_bench.engine.devices import choose_device, choose_precision
from feddg_bench.results.statistics import over_seeds

SHORT = {"image_size": 64, "batch_size": 16, "rounds": 5, "local_steps": 10}
# Each differs from the one before in one thing.
ARMS = {
    "torchvision's augmentation, fp32": ("torchvision", "fp32"),
    "Batched augmentation, fp32": ("fedavg", "fp32"),
}
if choose_precision("auto", choose_device("auto")) == "bf16":
    ARMS["Batched augmentation, bf16"] = ("fedavg", "bf16")
else:
    ARMS["Batched augmentation, bf16 with emulated convolutions"] = ("emulated", "bf16")


def cells(scores: pd.Series, before: pd.Series | None) -> str:
    gain = None if before is None else over_seeds(scores - before)
    change = (
        "{:+.2f} [{:+.2f}, {:+.2f}]".format(gain.mean, *gain.interval() or [gain.mean] * 2) if gain else ""
    )
    return f"{scores.mean():.2f} ± {scores.std():.2f} | {change}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", default="0-5")
    parser.add_argument("--results", type=Path, default=Path("results/shortcuts"))
    common = vars(parser.parse_args()) | {"dataset": "pacs", "preset": "cpu", "targets": "A"}
    common["plugins"] = [Path(__file__).with_name(name) for name in ("reference.py", "emulated.py")]

    runs = {
        name: feddg_bench.run(recipe, settings=SHORT | {"precision": precision}, **common).set_index("seed")
        for name, (recipe, precision) in ARMS.items()
    }
    print("| Training | Source validation | Change | Target | Change |\n|---|--:|--:|--:|--:|")
    before: dict[str, pd.Series] = {}
    for name, frame in runs.items():
        scores = {measure: frame[measure] for measure in ("source_val", "accuracy")}
        print(f"| {name} | {' | '.join(cells(own, before.get(key)) for key, own in scores.items())} |")
        before = scores


main()
