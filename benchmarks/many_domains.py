"""Time planning on a generated set of iWildCam's shape: 323 cameras and 203,029 tiny images.

Usage: python benchmarks/many_domains.py SCRATCH
"""

import sys
import time
from pathlib import Path

import numpy as np

from feddg_bench.config.study import Resources, Study
from feddg_bench.study.plan import plan

CLASSES = 182
# The cameras and images of each of WILDS's splits.
SPLITS = {
    "train": (range(243), 129_809),
    "id_val": (range(146), 7_314),
    "id_test": (range(164), 8_154),
    "val": (range(243, 275), 14_961),
    "test": (range(275, 323), 42_791),
}
CASES = {
    "first, which fills an empty cache": {"fixed_split": True, "clients": 100},
    "a fixed split with 100 clients": {"fixed_split": True, "clients": 100},
    "each of the 323 cameras left out": {},
}


def generate(folder: Path) -> None:
    """Write cameras of very unequal sizes, each with a few classes. An image's colour shows its class."""
    random, rows = np.random.RandomState(0), ["split,location_remapped,y,filename"]
    sizes, shares = random.lognormal(0, 1, 323), random.dirichlet(0.3 / np.arange(1, CLASSES + 1) ** 0.5, 323)
    colours = random.randint(0, 200, (CLASSES, 1, 3))
    (folder / "train").mkdir(parents=True)
    for split, (cameras, images) in SPLITS.items():
        for camera in random.choice(cameras, images, p=sizes[cameras] / sizes[cameras].sum()):
            label, name = random.multinomial(1, shares[camera]).argmax(), f"{len(rows)}.ppm"
            pixels = (colours[label] + random.randint(0, 56, (16, 3))).astype(np.uint8)
            (folder / "train" / name).write_bytes(b"P6 4 4 255\n" + pixels.tobytes())
            rows.append(f"{split},{camera},{label},{name}")
    (folder / "metadata.csv").write_text("\n".join(rows))


def main(scratch: Path) -> None:
    if not (data := scratch / "iwildcam_v2.0").exists():
        generate(data)
    for case, settings in CASES.items():
        settings = settings | {"image_size": 8}
        study = Study(
            methods="fedavg,ga",
            datasets=[str(data)],
            preset="demo",
            settings=settings,
            cache=scratch / "cache",
        )
        started = time.process_time()
        jobs = plan(study, Resources(device="cpu")).jobs
        print(f"Planning {len(jobs):,} trainings, {case}: {time.process_time() - started:.1f} CPU seconds.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
