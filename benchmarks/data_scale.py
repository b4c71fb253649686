"""Time and memory to index and cache generated sets of one, three and ten times PACS's size.

python benchmarks/data_scale.py SCRATCH_FOLDER
"""

import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from feddg_bench.data.cache import fill_digests
from feddg_bench.data.dataset import prepare, save_for_workers
from feddg_bench.data.sources import list_images

SIZES = (10_000, 30_000, 100_000)
SIDE = 128


def generate(folder: Path, count: int) -> None:
    """227-pixel JPEGs, as in PACS. Bytes after the image's end make each file distinct."""
    random, pictures = np.random.default_rng(0), []
    for _ in range(50):
        content = io.BytesIO()
        Image.fromarray(random.integers(0, 256, (40, 40, 3), np.uint8)).resize((227, 227)).save(
            content, "JPEG"
        )
        pictures.append(content.getvalue())
    for index in range(count):
        path = folder / f"domain{index % 4}" / f"class{index % 7}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pictures[index % len(pictures)] + str(index).encode())


def measure(folder: Path) -> str:
    cache, times = folder / "cache", [time.perf_counter()]
    cache.mkdir()
    listing = list_images(str(folder / "images"), None, cache)
    fill_digests(listing.items, listing.location, cache)
    times.append(time.perf_counter())
    save_for_workers(prepare(listing, SIDE, cache), SIDE, cache)
    times.append(time.perf_counter())
    prepare(list_images(str(folder / "images"), None, cache), SIDE, cache)
    times.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {len(listing.items):,} | {' | '.join(f'{s:.1f} s' for s in np.diff(times))} | {peak:.0f} MB |"


if __name__ == "__main__":
    print("| Images | Indexing | Caching | Opening again | Peak memory |\n|--:|--:|--:|--:|--:|")
    for size in SIZES:
        fresh_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch, fresh_process:
            generate(Path(scratch, "images"), size)
            print(fresh_process.submit(measure, Path(scratch).absolute()).result(), flush=True)
