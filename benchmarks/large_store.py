"""CPU time and peak memory of `bench report` on a generated store.

python benchmarks/large_store.py SCRATCH_FOLDER [--release FOLDER] [--records 12000]

The store has 15 methods with and without GA on PACS's four targets, with 40 rounds and 3 clients in a record.
FOLDER holds another release to compare with, as `pip install --no-deps --target FOLDER` leaves it.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from feddg_bench.store.identity import RunSpec
from feddg_bench.store.index import INDEX_FILE
from feddg_bench.system.files import canonical_json

REFERENCE = Path(__file__).parent.parent / "results/reference"
METHODS, ROUNDS = 15, 40
COMMANDS = {
    "`bench report`, with no index yet": [],
    "`bench report`": [],
    "The same, filtered down to 4 runs": ["--methods", "method1", "--seeds", "0"],
    "`bench report --out`": ["--out", "out"],
}


def write_document(path: Path, body: dict) -> None:
    """Write format 1, which both releases read."""
    content = canonical_json(body)
    head = f'{{"format": 1, "sha256": "{hashlib.sha256(content).hexdigest()}", "body": '
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(head.encode() + content + b"}\n")


def generate(store: Path, records: int) -> None:
    """Vary the reference records of FedAvg with and without GA, with random scores."""
    bodies = (json.loads(file.read_text())["body"] for file in sorted(REFERENCE.glob("*/record.json")))
    models = [
        body
        for body in bodies
        if RunSpec.model_validate(body["spec"]).recipe() in ("fedavg", "fedavg+ga")
        and (body["spec"]["seed"], len(body["client_sizes"])) == (0, 3)
    ]
    draw = random.Random(0).uniform
    for number in range(records):
        model, rest = models[number % len(models)], number // len(models)
        method = model["spec"]["method"] | dict.fromkeys(
            ("name", "label", "title"), f"method{rest % METHODS}"
        )
        settings = model["spec"]["settings"] | {"rounds": ROUNDS, "track_target": True}
        spec = model["spec"] | {"method": method, "settings": settings, "seed": rest // METHODS}
        first = model["rounds"][0]
        rounds = [
            first
            | {"source_val": draw(80, 95), "target_accuracy": draw(60, 80)}
            | {
                "clients": [
                    {k: v if k == "client" else v * draw(0.9, 1) for k, v in c.items()}
                    for c in first["clients"]
                ]
            }
            for _ in range(ROUNDS)
        ]
        selected = model["selected"] | {"accuracy": draw(60, 80)}
        folder = store / RunSpec.model_validate(spec).id
        write_document(folder / "record.json", model | {"spec": spec, "rounds": rounds, "selected": selected})
        write_document(folder / "plan.json", {"spec": spec, "stages": [], "arguments": ["--dataset", "pacs"]})


def measure(folder: Path, arguments: list[str], release: Path | None = None) -> tuple[float, float]:
    """Run a report in a fresh process, and return its CPU seconds and peak megabytes."""
    environment = os.environ | ({"PYTHONPATH": str(release.absolute())} if release else {})
    command = [sys.executable, "-m", "feddg_bench", "report", "--results", "store", *arguments]
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_all(folder: Path, release: Path | None) -> dict[str, tuple[float, float]]:
    """Time each command, from a store with no index. Releases don't share one."""
    (folder / "store" / INDEX_FILE).unlink(missing_ok=True)
    shutil.rmtree(folder / "out", ignore_errors=True)
    return {name: measure(folder, arguments, release) for name, arguments in COMMANDS.items()}


def print_line(name: str, ours: tuple[float, float], theirs: tuple[float, float] | None) -> None:
    cells = [f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in filter(None, (ours, theirs))]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--records", type=int, default=12_000)
    given = parser.parse_args()
    releases = ["This release", "That one"] if given.release else ["This release"]
    print(f"| At {given.records:,} records | {' | '.join(releases)} |\n|---|{'--:|' * len(releases)}")
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        folder = Path(scratch)
        generate(folder / "store", given.records)
        ours, theirs = measure_all(folder, None), measure_all(folder, given.release) if given.release else {}
        for name in ours:
            print_line(name, ours[name], theirs.get(name))
