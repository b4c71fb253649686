"""A large store's index only saves time: every report is the same without it."""

import os
import shutil
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.store import index
from feddg_bench.store.runs import RunFolder
from records import store, store_row

INDEX = Path("results/runs", index.INDEX_FILE)


@pytest.fixture(autouse=True)
def indexed(scratch_folder, monkeypatch):
    monkeypatch.setattr(index, "FEWEST_INDEXED", 1)
    store_row("fedavg", [60, 70], stages={"tent": 75})
    frame = feddg_bench.report()
    assert INDEX.exists()
    return frame


def test_it_spares_the_parsing_of_records(indexed, monkeypatch):
    monkeypatch.setattr(RunFolder, "record", None)
    assert feddg_bench.report().equals(indexed)


@pytest.mark.parametrize("kept_bytes", [None, 100])
def test_it_may_be_deleted_or_damaged(indexed, kept_bytes):
    INDEX.unlink() if kept_bytes is None else INDEX.write_bytes(INDEX.read_bytes()[:kept_bytes])
    assert feddg_bench.report().equals(indexed) and INDEX.stat().st_size > 1000


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 9, "body": {}}'])
def test_another_file_under_its_name_is_passed_over_and_stays(indexed, content):
    INDEX.write_bytes(content)
    assert feddg_bench.report().equals(indexed) and INDEX.read_bytes() == content


def test_new_changed_and_removed_runs_are_noticed():
    store("fedsr", "photo", 0, 11)
    store("fedavg", "photo", 0, 22, stages={"tent": 33})
    shutil.rmtree(store("fedavg", "sketch", 1, 0).path)
    frame = feddg_bench.report()
    assert {11, 22, 33} < set(frame.accuracy) and frame.query(
        "target == 'sketch' and seed == 1"
    ).accuracy.isna().all()
    INDEX.unlink()
    assert feddg_bench.report().equals(frame)


@pytest.mark.parametrize("file", ["record.json", "stage-*.json"])
@pytest.mark.parametrize("stamp_changes", [True, False])
def test_damage_is_noticed_every_time(bench, indexed, monkeypatch, file, stamp_changes):
    if not stamp_changes:  # As when a disk fails.
        monkeypatch.setattr(index, "_stamp", lambda folder: "")
        feddg_bench.report()
    (path,) = Path("results/runs", indexed.run[0]).glob(file)
    before = path.stat()
    path.write_text(path.read_text().replace('"accuracy":', '"accuracy":1', 1)[:-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        result = bench("report")
        assert "is damaged" in result.err and "(1/2)" in result.out


def test_a_read_only_store_works(indexed, monkeypatch):
    def refuse(path, document):
        raise PermissionError(path)

    INDEX.unlink()
    monkeypatch.setattr(index.documents, "write", refuse)
    assert feddg_bench.report().equals(indexed) and not INDEX.exists()
