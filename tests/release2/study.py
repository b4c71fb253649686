"""The study behind `stored/`. Run this file with release 2 installed, in a copy of that folder's inputs."""

import runpy
import shutil
from pathlib import Path

RELEASE_1 = runpy.run_path(str(Path(__file__).parents[1] / "release1/study.py"))
SETTINGS = {"rounds": 4, "local_steps": 2, "batch_size": 4, "image_size": 8, "train": "head"}
FLAGS = [f"--set={name}={value}" for name, value in SETTINGS.items()]
FLAGS += ["--preset=demo", "--targets=d", "--seeds=0", "--jobs=1", "--device=cpu"]
FLAGS += ["--plugin=second_plugin.py", "--cache=cache"]
TUNED = ["reproduce", "paper.toml", "--dataset=data", "--results=finished", *FLAGS]
PLAIN = ["run", "--methods=second+ga", "--dataset=data", *FLAGS]
WITH_A_COPY = ["run", "--methods=fedavg", "--dataset=copied", "--results=copies", *FLAGS]
REPORT = ["report", "--results=finished", "--methods=second+ga", "--out=written"]
CHECK = ["data", "check", "data", "--cache=cache", "--out=written"]
EXPORT = [
    "export",
    "--results=finished",
    "--methods=second+ga",
    "--cache=cache",
    "--out=exported.safetensors",
]
SWA = ["--methods=fedasam-swa:start=0.25", "--dataset=data", *FLAGS[:-2], "--cache=cache"]
"""FedASAM*, which was one part."""


def draw_data():
    """Release 1's images, and a second set whose target has a copy of a source's image."""
    RELEASE_1["draw_data"]()
    shutil.copytree("data", "copied")
    shutil.copy("copied/a/x/0.ppm", "copied/d/x/0.ppm")


if __name__ == "__main__":
    bench = RELEASE_1["bench"]
    draw_data()
    bench(*TUNED)
    bench(*PLAIN, "--results=finished")
    bench(*PLAIN, "--results=unfinished", "--until-round=2")
    bench(*WITH_A_COPY, "--set=precision=auto")
    for name, flag in {"runs": "--format=csv", "trials": "--trials", "history": "--history"}.items():
        Path(f"{name}.csv").write_bytes(bench("report", "--results=finished", flag))
    for command in (REPORT, CHECK, EXPORT):
        bench(*command)
    bench("tune", *SWA, "--trials=2", "--results=swa")
    bench("run", *SWA, "--results=swa-unfinished", "--until-round=3")
    bench("run", *SWA, "--results=swa-finished")
    bench("export", "--results=swa-finished", "--cache=cache", "--out=swa.safetensors")
    Path("swa-trials.csv").write_bytes(bench("report", "--results=swa", "--trials"))
