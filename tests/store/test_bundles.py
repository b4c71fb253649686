"""`bench bundle`, reading a bundle, and `--reuse`."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench import InputError
from feddg_bench.store import bundle
from feddg_bench.store.runs import run_folders
from helpers import flags, outcomes, train

pytestmark = pytest.mark.usefixtures("no_plots")

PLUGIN = """
from pathlib import Path
from feddg_bench import Method
from scales import TWICE
Path("imported").touch()

class Mine(Method):
    def loss(self, model, batch, client):
        return TWICE * super().loss(model, batch, client)
"""
SUITE = """
format = 3
baseline = "fedavg"
trials = 2
search = "{search}"
columns = ["parameters", "traffic"]
rows = [{{ recipe = "fedavg" }}, {{ recipe = "mine+ga", title = "Ours" }}, {{ recipe = "fedavg+t3a" }}]
"""


def reproduce(bench, tiny, *words, search="once"):
    Path("mine.py").write_text(PLUGIN)
    Path("scales.py").write_text("TWICE = 2\n")
    Path("paper.toml").write_text(SUITE.format(search=search))
    where = "--plugin=mine.py", "--targets=d", "--seeds=0,1", "--jobs=1"
    return bench("reproduce", "paper.toml", *where, *flags(tiny, rounds=1), *words)


def contents(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("search", ["once", "per-seed"])
def test_a_bundle_gives_the_same_latex_elsewhere_and_names_nobody(bench, tiny, tmp_path, monkeypatch, search):
    reproduce(bench, tiny, search=search)
    train("am", tiny, {"rounds": 2}, results="results/runs")
    bench("bundle", "--suite=paper.toml", "--out=a.zip")
    bench("bundle", "--suite", Path("paper.toml").absolute(), "--out=b.zip")
    assert Path("a.zip").read_bytes() == Path("b.zip").read_bytes()
    files = contents("a.zip")
    assert {"plugins/mine.py", "plugins/scales.py", "suite/paper.toml"} < files.keys()
    assert "torch" in json.loads(files["bundle.json"])["body"]["versions"]
    # Two rows' winners: on two seeds, and with `once` on its own seed too.
    assert files["runs.jsonl"].count(b'/record.json"') == (6 if search == "once" else 4)
    assert not [name for name, content in files.items() if b"pytest" in content or b"/tmp" in content]

    wanted = {file.name: file.read_bytes() for file in Path("reports/runs").glob("*.tex")}
    Path("elsewhere").mkdir()
    Path("a.zip").rename("elsewhere/a.zip")
    shutil.rmtree("results")
    monkeypatch.chdir("elsewhere")
    bench("report", "--results=a.zip", "--out=tables")
    assert len(wanted) == 3 and {name: Path("tables", name).read_bytes() for name in wanted} == wanted
    assert len(feddg_bench.report("a.zip", trials=True)) == (6 if search == "once" else 12)
    assert "done" in bench("status", "--results=a.zip").out
    assert (
        not Path("imported").exists() and "feddg-bench-bundle" not in Path("tables/report.html").read_text()
    )


@pytest.mark.parametrize("source", ["theirs.zip", "theirs"])
def test_reused_runs_are_not_trained(bench, tiny, source, monkeypatch):
    printed = reproduce(bench, tiny, "--results=theirs").out
    bench("bundle", "--results=theirs", "--out=theirs.zip")
    assert " 0 to do" in reproduce(bench, tiny, "--reuse", source, "--dry-run").out
    assert not Path("results").exists()
    with monkeypatch.context() as patch:
        patch.delattr("feddg_bench.engine.run.Run.train")
        assert reproduce(bench, tiny, "--reuse", source).out == printed
    assert feddg_bench.report().equals(feddg_bench.report("theirs"))
    assert (
        "1 training(s), of which 0"
        in bench("run", "--methods=am", *flags(tiny), "--targets=d", "--seeds=0", "--reuse", source).err
    )


def test_only_what_is_lacking_is_trained(tiny, logged):
    train("fedavg", tiny, results="theirs")
    train("fedavg,am", tiny, reuse="theirs")
    assert "2 training(s), of which 1 are done." in logged
    train("fedavg,am", tiny, results="plain")
    assert outcomes("results") == outcomes("plain")
    train("fedavg", tiny, {"rounds": 1}, reuse="theirs")
    assert any("theirs has none of this study's runs" in line for line in logged)
    with pytest.raises(InputError, match="does not exist"):
        train("fedavg", tiny, reuse="their")


@pytest.fixture
def plain(tiny, bench):
    train("fedavg", tiny, {"rounds": 1}, results="results/runs", seeds="0,1")
    run_folders(Path("results/runs"))[0].record_file.unlink()
    bench("bundle", "--out=good.zip")
    return contents("good.zip")


def test_a_missing_run_stays_missing(plain, bench):
    assert "Missing from fedavg" in bench("report", "--results=good.zip").out
    assert not [name for name, content in plain.items() if b"pytest" in content]


def test_a_brief_bundle_lacks_only_the_clients_scores(plain, bench, logged):
    bench("bundle", "--brief", "--out=brief.zip")
    whole, brief = (feddg_bench.report(name, history=True) for name in ("good.zip", "brief.zip"))
    kept = ["round", "client", "weight", "source_val", "target_accuracy"]
    assert (
        brief[kept].equals(whole[kept]) and brief.local_loss.isna().all() and whole.local_loss.notna().all()
    )
    assert feddg_bench.report("brief.zip").equals(feddg_bench.report("good.zip"))


def test_a_run_without_its_model_is_trained_for_a_further_stage(tiny, bench, logged):
    train("fedavg,am", tiny, results="theirs")
    bench("bundle", "--results=theirs", "--out=theirs.zip")
    assert set(train("fedavg+t3a,am", tiny, reuse="theirs.zip").state) == {"done"}
    assert "Copied 1 run(s) from theirs.zip." in logged and not any(
        "trained again" in line for line in logged
    )


@pytest.mark.parametrize("name", ["../out.json", "plans/../../out.json", "0123456789abcdef/run.py"])
def test_only_a_stores_files_are_unpacked(bench, name):
    Path("bad.zip").write_bytes(bundle.packed({"runs.jsonl": bundle.as_lines({name: b"{}"})}, None, "", {}))
    assert "line 1 of runs.jsonl" in bench("report", "--results=bad.zip", expect=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: {"README.md": b"Other"}, "README.md doesn't match its checksum"),
        (lambda files: {"runs/more.json": b"{}"}, "added or removed"),
        (lambda files: {"../out.txt": b""}, "outside its own folder"),
        (lambda files: {"/out.txt": b""}, "outside its own folder"),
        (lambda files: {"runs\\..\\..\\out.txt": b""}, "outside its own folder"),
        (lambda files: {"large": bytes(10**6)}, "unpacks to more than"),
        (
            lambda files: {"bundle.json": files["bundle.json"].replace(b'"format": 1', b'"format": 2')},
            "newer",
        ),
        (
            lambda files: {"bundle.json": files["bundle.json"].replace(b"tables", b"chairs")},
            "bad.zip/bundle.json",
        ),
    ],
)
def test_a_changed_bundle_is_refused(plain, bench, monkeypatch, change, message):
    monkeypatch.setattr(bundle, "MOST_BYTES", 500_000)
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (plain | change(plain)).items():
            archive.writestr(name, content)
    assert message in bench("report", "--results=bad.zip", expect=2).err


def test_a_cut_bundle_and_a_users_file(plain, bench, tiny):
    Path("cut.zip").write_bytes(Path("good.zip").read_bytes()[:-30])
    assert "nor a whole file" in bench("report", "--results=cut.zip", expect=2).err
    assert "left as it is" in bench("bundle", "--out=cut.zip", expect=2).err
    assert "--reuse" in bench("run", "--methods=fedavg", *flags(tiny), "--results=good.zip", expect=2).err


def test_a_plugin_that_names_its_author_or_has_changed(bench, tiny, monkeypatch):
    reproduce(bench, tiny, "--seeds=2")
    monkeypatch.setattr("getpass.getuser", lambda: "mcurie")
    for comment in ("# By MCurie.", "# As in /home/marie/old.py."):
        Path("scales.py").write_text(f"TWICE = 2\n{comment}\n")
        assert "scales.py, line 2" in bench("bundle", "--out=a.zip", expect=2).err
    assert not Path("a.zip").exists()
    Path("scales.py").write_text("TWICE = 30\n")
    assert "lacks the code of mine" in bench("bundle", "--out=a.zip").err
    assert not [name for name in contents("a.zip") if name.startswith("plugins")]
