"""The ways of network file systems and full disks, played by stand-ins for the system's calls."""

import errno
import os
import stat
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from feddg_bench import InputError
from feddg_bench.engine.jobs import Outcome
from feddg_bench.launch.backlog import Backlog
from feddg_bench.system.files import write_atomically
from helpers import open_run, train


def failing(number):
    def call(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_store_without_flock_is_refused_before_any_training(tiny, monkeypatch, number):
    monkeypatch.setattr(
        "feddg_bench.store.locks.fcntl", SimpleNamespace(flock=failing(number), LOCK_EX=2, LOCK_NB=4)
    )
    with pytest.raises(InputError, match="results' has no flock"):
        train("fedavg", tiny)
    assert not list(Path("results").iterdir())


def test_a_rename_is_followed_by_a_sync_of_its_folder(monkeypatch):
    synced = []
    monkeypatch.setattr(
        "os.fsync", lambda fd: synced.append((os.fstat(fd).st_ino, Path("new/file").exists()))
    )
    write_atomically(Path("new/file"), b"x")
    here, file, folder = (Path(name).stat().st_ino for name in (".", "new/file", "new"))
    assert synced == [(here, False), (file, False), (folder, True)]


def test_a_file_system_that_cannot_sync_folders_still_works(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and failing(errno.EINVAL)())
    write_atomically(Path("file"), b"x")
    assert Path("file").read_bytes() == b"x"


@pytest.mark.parametrize("call", ["mkdir", "fsync", "replace"])
def test_a_full_disk_names_the_path_and_leaves_nothing(monkeypatch, call):
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space left on device: 'reports/table.tex'"):
        write_atomically(Path("reports/table.tex"), b"x")
    assert not list(Path().glob("reports/*"))


def test_a_file_that_is_too_busy_to_delete_fails_no_run(tiny, monkeypatch):
    unlink = Path.unlink

    def busy(path, missing_ok=False):
        return failing(errno.EBUSY)() if "results" in path.parts else unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", busy)
    assert list(train("fedavg", tiny, keep_models="none").state) == ["done"]


def test_a_record_that_this_host_remembers_as_absent_is_found(tiny, monkeypatch):
    """As on NFS: a file stays absent until its folder is opened."""
    train("fedavg", tiny, results="results/runs")
    job, opened = open_run("fedavg", tiny).job, set()
    scandir, read_bytes = os.scandir, Path.read_bytes
    monkeypatch.setattr(os, "scandir", lambda folder: opened.add(folder) or scandir(folder))
    monkeypatch.setattr(
        Path,
        "read_bytes",
        lambda path: read_bytes(path) if path.parent in opened else failing(errno.ENOENT)(),
    )
    assert not job.is_done()
    Backlog([job], lambda outcome: None).settle(Outcome(run=job.spec.id, state="done"), "elsewhere")
    assert job.is_done()


def test_the_version_and_the_word_on_windows(bench, monkeypatch):
    monkeypatch.setattr("feddg_bench.system.support.sys", SimpleNamespace(platform="win32"))
    assert bench("--version").out == f"feddg-bench {version('feddg-bench')}"
    assert "WSL" in bench("status", expect=2).err
    with pytest.raises(InputError, match="doesn't run on Windows"):
        train("fedavg", "digits")


def test_on_macos_the_drive_is_flushed_too(monkeypatch):
    calls = []
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: calls.append(command))
    write_atomically(Path("file"), b"content")
    assert calls == [51, 51]  # The file, and its folder.
