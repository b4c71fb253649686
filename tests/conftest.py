import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import torch

from feddg_bench.cli.main import main
from feddg_bench.testing.tiny import Sandbox
from helpers import draw_tree

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_configure():
    if folder := os.environ.get("FEDDG_BENCH_DATA"):
        os.environ["FEDDG_BENCH_DATA"] = str(Path(folder).absolute())


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session", autouse=True)
def real_data(cache):
    """The user's data folder, which only the tests that ask for it see."""
    with pytest.MonkeyPatch.context() as patch:
        folder = os.environ.get("FEDDG_BENCH_DATA")
        patch.delenv("FEDDG_BENCH_DATA", raising=False)
        patch.setenv("FEDDG_BENCH_CACHE", str(cache))
        yield folder and Path(folder)


@pytest.fixture(scope="session")
def pacs(real_data):
    if not real_data:
        pytest.skip("Set FEDDG_BENCH_DATA to a folder that holds PACS and its official lists.")
    return real_data


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """A tiny run would spend most of its time in fsync. Subprocesses still call the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return draw_tree(tmp_path_factory.mktemp("data") / "tiny", {"a": 18, "b": 27, "c": 36, "d": 24})


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The settings of a text head on a tiny random CLIP."""
    return Sandbox(tmp_path_factory.mktemp("models")).clip_settings()


@pytest.fixture
def bench(capsys, monkeypatch):
    """The command line, in this process."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == expect, err
        assert "Traceback" not in err
        return SimpleNamespace(out=" ".join(out.split()), raw=out, err=err)

    return call


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than a tiny training."""
    monkeypatch.setattr("feddg_bench.reporting.report.Report.plots", lambda self: [])


@pytest.fixture
def logged(monkeypatch):
    """What the product logs, whether or not the command line has set logging up."""
    lines = []
    logging.getLogger("feddg_bench").setLevel(logging.INFO)
    monkeypatch.setattr("logging.Logger.callHandlers", lambda self, record: lines.append(record.getMessage()))
    return lines
