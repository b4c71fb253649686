import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import feddg_bench
from feddg_bench.config.study import Resources, Study
from feddg_bench.data.cache import cache_folder
from feddg_bench.data.dataset import prepare
from feddg_bench.data.sources import list_images
from feddg_bench.engine.run import Run
from feddg_bench.store.checkpoint import read_model
from feddg_bench.store.runs import RunFolder, run_folders
from feddg_bench.study.plan import plan

ROOT = Path(__file__).parent.parent
TINY = {"rounds": 3, "local_steps": 2, "batch_size": 8}
NO_NORM = (
    "class NoNorm(Method):\n    def build(self, model, setup):\n"
    "        for layer in model.backbone.children():\n            layer[1] = torch.nn.Identity()\n"
    "        return model\n"
)


def draw_image(path, seed, label=0):
    pattern = np.random.RandomState(label).uniform(0, 130, (4, 4, 1)).repeat(4, 0).repeat(4, 1)
    noise = np.random.RandomState(zlib.crc32(repr(seed).encode())).uniform(0, 120, (16, 16, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pattern + noise).astype(np.uint8)).save(path, "PNG")


def draw_tree(root, sizes, classes=("cat", "dog", "owl")):
    for position, (domain, size) in enumerate(sizes.items()):
        for index in range(size):
            label = index % len(classes)
            draw_image(root / domain / classes[label] / f"{index}.png", (position, index), label)
    return root


def load(dataset, data=None):
    return prepare(list_images(str(dataset), data, cache_folder()), 8, cache_folder())


def identity(dataset):
    return dataset.spec.fingerprint, dataset.spec.split_sha256


def train(recipes, dataset, settings=(), results="results", **options):
    """Tiny runs on the last domain. Returns the frame, indexed by recipe."""
    base = {
        key: value for key, value in TINY.items() if not (key == "local_steps" and "local_epochs" in settings)
    }
    options = {"targets": "d", "seeds": 0, "jobs": 1, "device": "cpu", "preset": "demo"} | options
    frame = feddg_bench.run(
        recipes, dataset=dataset, settings=base | dict(settings), results=results, **options
    )
    return frame.set_index("recipe")


def flags(dataset, **settings):
    chosen = [f"--set={key}={value}" for key, value in (TINY | settings).items()]
    return ["--dataset", str(dataset), "--preset", "demo", "--device", "cpu", *chosen]


def plan_of(recipes, dataset, settings=(), **options):
    """The plan of tiny runs on the last domain."""
    options = {"preset": "demo", "targets": ["d"], "seeds": [0], "settings": TINY | dict(settings)} | options
    return plan(Study(methods=recipes, datasets=[str(dataset)], **options), Resources(device="cpu"))


def open_run(recipe, dataset, settings=(), target="d", plugins=()):
    return Run(
        plan_of([recipe], dataset, settings, targets=[target], plugins=plugins).jobs[0], torch.device("cpu")
    )


def report_file(name, reports="reports/runs"):
    """A file in the folder of the study that was reported on last."""
    (*_, page) = sorted(Path(reports).glob("*/report.html"), key=lambda file: file.stat().st_mtime_ns)
    return page.parent / name


def record_of(frame, recipe, results="results"):
    return RunFolder(Path(results), frame.run[recipe]).record()


def last_model(frame, recipe, results="results"):
    checksum = record_of(frame, recipe, results).last.model_sha256
    return read_model(RunFolder(Path(results), frame.run[recipe]).model_file(checksum), checksum)


def outcomes(results):
    """All that must be equal between two stores of the same runs."""
    records = [folder.record() for folder in run_folders(Path(results))]
    assert records and all(records)
    return {r.spec.id: (r.selected, r.last, r.rounds, r.cost.up, r.cost.down, r.cost.steps) for r in records}


def start(*arguments, **options):
    command = [sys.executable, "-m", "feddg_bench", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None or condition(), process.communicate()[1]
        time.sleep(0.02)
    return value


def write_plugin(body, name="mine.py"):
    header = (
        "import os, signal, time, torch\nfrom dataclasses import dataclass\nfrom pathlib import Path\n"
        "from feddg_bench import Method, Stage, Weighting\n"
    )
    Path(name).write_text(header + body)
    return Path(name).absolute()
