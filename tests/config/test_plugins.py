import os
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench import InputError, RunError, load_model
from feddg_bench.config.registry import Registry
from helpers import ROOT, flags, start, train, write_plugin

SCALED = (
    "class Mine(Method):\n    def loss(self, model, batch, client):\n        return {} * super().loss(model,"
    " batch, client)\n"
)


@pytest.mark.slow
def test_the_example_works_with_ga_a_stage_many_clients_and_workers(bench, tiny, no_plots):
    settings = flags(tiny, clients_per_domain=2, clients_per_round=3, domain_mix=0.2)
    plugin = ["--plugin", ROOT / "examples/fedcoral.py"]
    result = bench("run", "--methods", "fedcoral+ga+tent", *plugin, *settings, "--seeds", "0", "--jobs", "2")
    assert "fedcoral+ga+tent" in result.out and "missing" not in result.out
    assert "one feature covariance a round" in bench("report").out
    assert "strength=1.0" in bench("list", *plugin).out


def test_a_weighting_and_a_stage(tiny):
    plugin = write_plugin(
        "class Root(Weighting):\n    def weights(self, federation):\n        return federation.sizes.sqrt()\n"
        "class First(Stage):\n    def predict(self, model, batches):\n"
        "        return [torch.eye(3)[[0] * len(images)] for images in batches]\n"
    )
    assert train("root+first", tiny, plugins=plugin).accuracy.iloc[0] == pytest.approx(100 / 3)
    weights = feddg_bench.report("results", history=True).weight
    assert weights[1] / weights[0] == pytest.approx((24 / 15) ** 0.5)


def test_edited_code_is_trained_again_and_never_pooled(tiny):
    first = train("mine", tiny, plugins=write_plugin(SCALED.format(2)))
    commented = train("mine", tiny, plugins=write_plugin("# A comment.\n" + SCALED.format(2), "moved.py"))
    edited = train("mine", tiny, plugins=write_plugin(SCALED.format(3)), seeds="0,1")
    assert commented.run["mine"] == first.run["mine"] and first.model_sha256["mine"] not in set(
        edited.model_sha256
    )
    assert sorted(feddg_bench.report("results").groupby("recipe").size()) == [1, 2]


def test_editing_a_module_beside_the_plugin_counts(tiny, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    plugin, digests = write_plugin("import my_numbers\n" + SCALED.format("my_numbers.SCALE")), set()
    for scale in (2, 3):
        Path("my_numbers.py").write_text(f"SCALE = {scale}\n")
        os.utime("my_numbers.py", (1, 1))  # An edit within a second must not be hidden by cached bytecode.
        digests.add(train("mine", tiny, plugins=plugin).model_sha256["mine"])
    assert len(digests) == 2


def test_an_edit_while_runs_are_waiting_fails_them(tiny):
    edit = (
        "    def finish(self, model, client):\n       "
        " Path('mine.py').write_text(Path('mine.py').read_text().replace('2 *', '3 *'))\n"
    )
    with pytest.raises(RunError, match="1 training.*mine changed after this run was planned"):
        train("mine", tiny, plugins=write_plugin(SCALED.format(2) + edit), seeds="0,1")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1\ndef broken(:\n", r"mine.py, line 6: SyntaxError"),
        ("import nowhere_at_all\n", r"mine.py, line 5: ModuleNotFoundError"),
        ("\ntorch.zeros('x')\n", r"mine.py, line 6: TypeError"),
        ("x = 1\n", "defines no subclass"),
        ("class FedAvg(Method): pass\n", "Two parts are named 'fedavg'"),
        ("class Mine(Method):\n    name = 'a+b'\n", "can't be a name"),
        ("class Mine(Method):\n    rate: float = 1\n", "@dataclass"),
        ("class Mine(Stage):\n    batch_size = 8\n", "needs a type annotation"),
    ],
)
def test_a_bad_plugin_is_named(body, message):
    with pytest.raises(InputError, match=message):
        Registry([write_plugin(body)])


def test_an_error_in_a_hook_gives_its_file_and_line(tiny):
    with pytest.raises(RunError, match=r"mine.py, line 7: ZeroDivisionError"):
        train("mine", tiny, plugins=write_plugin(SCALED.format("1 / 0")))


@pytest.mark.slow
def test_an_entry_point(tiny):
    Path("site/lab-1.0.dist-info").mkdir(parents=True)
    Path("site/lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    Path("site/lab-1.0.dist-info/entry_points.txt").write_text("[feddg_bench.parts]\nours = lab:Mine\n")
    write_plugin(SCALED.format(2), "site/lab.py")
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    process = start(
        "run", "--methods", "ours+ga", *flags(tiny), "--seeds", "0", "--targets", "d", env=environment
    )
    assert "ours+ga" in process.communicate()[0] and process.returncode == 0
    assert '"code":"' in next(Path("results/runs").glob("*/record.json")).read_text()


def test_a_plugin_keeps_a_name_that_a_built_in_part_has_too(bench, tiny, logged):
    plugin = write_plugin("class FedSR(Method): pass\n")
    frame = train("fedavg,fedsr", tiny, {"rounds": 1}, plugins=plugin)
    assert frame.model_sha256.nunique() == 1 and "'fedsr' means your plugin here" in " ".join(logged)
    bench("export", "--results", "results", "--methods", "fedsr")
    with pytest.raises(InputError, match="trained with the plugin 'fedsr'"):
        load_model("model.safetensors")
