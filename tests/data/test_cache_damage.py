"""A cache that is damaged, larger than memory, or on a full disk."""

import errno
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from feddg_bench.data import pixels
from feddg_bench.data.cache import stamp
from feddg_bench.data.cached import DataFiles
from feddg_bench.data.dataset import save_for_workers
from feddg_bench.data.readers import digits
from feddg_bench.data.table import ImageTable
from helpers import identity, load
from hub import parquet_of


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setenv("FEDDG_BENCH_CACHE", "cache")


def spoil(file):
    with file.open("r+b") as opened:
        opened.seek(5000)
        opened.write(bytes(3))


def all_images(files):
    table = ImageTable(files, torch.device("cpu"))
    return next(table.load([torch.arange(len(table.labels))]))


def test_an_untouched_cache_is_not_read_and_a_damaged_one_is_rebuilt(tiny, monkeypatch, logged):
    file = load(tiny).pixels.file
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(pixels, "zlib")
        load(tiny)
    spoil(file)
    assert file.read_bytes() != whole == load(tiny).pixels.file.read_bytes()
    assert any("are damaged, and are made again" in line for line in logged)


def test_damage_that_leaves_no_trace_on_the_file_never_reaches_a_model(tiny, logged):
    files = save_for_workers(load(tiny), 8, Path("cache"))
    clean = all_images(files)
    spoil(files.pixels)
    before = stamp(files.pixels)
    assert torch.equal(all_images(files), clean) and any("are damaged" in line for line in logged)
    assert stamp(files.pixels) != before


def test_images_kept_on_the_device_are_the_same_and_checked(tiny, monkeypatch):
    files = save_for_workers(load(tiny), 8, Path("cache"))
    clean = all_images(files)
    spoil(files.pixels)
    monkeypatch.setattr("feddg_bench.data.table.fits_on", lambda *_: True)
    monkeypatch.setattr("feddg_bench.data.table._IMAGES_PER_UPLOAD", 40)
    assert torch.equal(all_images(files), clean)


def test_a_damaged_note_of_digests_changes_no_fingerprint(tiny):
    clean = load(tiny)
    [note] = Path("cache/digests").iterdir()
    note.write_text(note.read_text().replace(clean.items[0].digest, clean.items[1].digest))
    assert identity(load(tiny)) == identity(clean)


def test_lost_digits_are_drawn_again():
    folder = digits.digits_folder(Path("cache"))
    files = sorted(folder.glob("*/*/*"))
    content = files[1].read_bytes()
    files[0].unlink()
    files[1].write_bytes(files[2].read_bytes())
    assert sorted(digits.digits_folder(Path("cache")).glob("*/*/*")) == files and len(files) == 1797
    assert files[1].read_bytes() == content


def test_images_unpacked_from_parquet_are_unpacked_again(tiny):
    Path("set.parquet").write_bytes(parquet_of(sorted(tiny.glob("[ab]/*/*"))))
    clean = load("set.parquet")
    Path(clean.items[0].path).write_bytes(Path(clean.items[1].path).read_bytes())
    assert identity(load("set.parquet")) == identity(clean)


def test_a_cache_larger_than_memory_is_mapped(tiny, logged):
    files = save_for_workers(load(tiny), 8, Path("cache"))
    clean, columns = all_images(files), dict(np.load(files.table))
    # A sparse file, with the real rows at its very end.
    empty_rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // (8 * 8 * 3)
    with Path("huge.u8").open("wb") as huge:
        huge.seek(empty_rows * 8 * 8 * 3)
        huge.write(files.pixels.read_bytes())
    np.savez("huge.npz", **columns | {"row": columns["row"] + empty_rows})
    logged.clear()
    assert torch.equal(all_images(DataFiles(table="huge.npz", pixels="huge.u8", side=8)), clean)
    assert not logged
    Path("huge.u8").unlink()


@pytest.mark.parametrize(
    ("call", "place"), [("os.pwrite", "cache/pixels/"), ("pathlib.Path.write_bytes", "cache/unpacked/")]
)
def test_a_full_disk_names_the_path_and_leaves_no_part(tiny, bench, monkeypatch, call, place):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("set.parquet").write_bytes(parquet_of(sorted(tiny.glob("[ab]/*/*"))))
    monkeypatch.setattr(call, full)
    message = bench("data", "check", "set.parquet", expect=1).err
    assert "No space left" in message and place in message and not list(Path().rglob("*.partial"))
