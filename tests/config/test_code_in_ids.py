"""A run's id covers all of the user's code that shaped it, and its label says whose code that is."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import feddg_bench
import feddg_methods
from feddg_bench import InputError, RunError
from feddg_bench.engine.run import feature_cache
from helpers import flags, open_run, report_file, start, train, write_plugin

QUICK = {"rounds": 1}
LOSS = "class Mine(Method):\n    def loss(self, model, batch, client):\n{}"
SCALED = "        return {} * super().loss(model, batch, client)\n"
ON_PATH = "sys.path.insert(0, str(Path(__file__).parents[1] / 'lab'))\n"
BY_FILE = (
    "spec = importlib.util.spec_from_file_location('any', Path(__file__).parents[1] / 'lab/scales.py')\n"
    "scales = importlib.util.module_from_spec(spec)\nspec.loader.exec_module(scales)\n"
)
# How a plugin comes by lab/scales.py: its lines at the top, and those in its hook.
WAYS = {
    "at the top": (ON_PATH + "import scales\n", ""),
    "in a hook": (ON_PATH, "import scales\n"),
    "with the path in a hook too": ("", ON_PATH + "import scales\n"),
    "by name in a hook": (ON_PATH + "NAME = 'scales'\n", "scales = importlib.import_module(NAME)\n"),
    "by a name from a loop": (ON_PATH + "(scales,) = [importlib.import_module(n) for n in ['scales']]\n", ""),
    "by file": (BY_FILE, ""),
    "by file in a hook": ("", BY_FILE),
    "through a package": (ON_PATH, "from tools.deep import scales\n"),
}


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    monkeypatch.setattr("sys.path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("scales", "tools")]:
        del sys.modules[name]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1, 1))  # An edit within a second must not be hidden by cached bytecode.


def plugin_with(top, in_hook):
    Path("plugins").mkdir(exist_ok=True)
    hook = "".join(f"        {line}\n" for line in in_hook.splitlines()) + SCALED.format("scales.SCALE")
    return write_plugin("import importlib.util, sys\n" + top + LOSS.format(hook), "plugins/mine.py")


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_in_another_folder_is_a_new_run(tiny, way):
    write("lab/tools/__init__.py", "")
    write("lab/tools/deep/__init__.py", "from .. import near\nscales = near.scales\n")
    write("lab/tools/near.py", "import scales\n")
    plugin, runs = plugin_with(*WAYS[way]), []
    for text in ("SCALE = 2\n", "SCALE = 3\n", "# As at first.\nSCALE = (2)\n"):
        write("lab/scales.py", text)
        write("lab/tools/never_imported.py", text)
        runs.append(train("mine", tiny, QUICK, plugins=plugin).loc["mine"])
    assert runs[0].run == runs[2].run != runs[1].run
    plain = train("mine", tiny, QUICK, plugins=write_plugin(LOSS.format(SCALED.format(3))))
    assert runs[0].model_sha256 != runs[1].model_sha256 == plain.model_sha256["mine"]


def test_a_module_that_is_not_imported_does_not_count(tiny):
    write("lab/scales.py", "SCALE = 2\n")
    write("lab/tools/__init__.py", "")
    plugin, runs = plugin_with(ON_PATH + "import scales, tools\n", ""), set()
    for text in ("x = 1\n", "x = 2\n"):
        write("lab/tools/plots.py", text)
        runs.add(train("mine", tiny, QUICK, plugins=plugin).run["mine"])
    assert len(runs) == 1


@pytest.mark.parametrize("way", ["in a hook", "by a name from a loop"])
@pytest.mark.slow
def test_workers_and_later_commands_agree_on_the_id(tiny, way):
    plugin = plugin_with(*WAYS[way])
    write("lab/scales.py", "SCALE = 2\n")
    here = train("mine", tiny, QUICK, plugins=plugin).run["mine"]
    arguments = ["--plugin", plugin, *flags(tiny, rounds=1), "--targets=d", "--seeds=0,1", "--jobs=2"]
    process = start("run", "--methods=mine", *arguments)
    assert process.communicate() and process.returncode == 0
    assert feddg_bench.report("results/runs").run[0] == here


def test_a_file_that_only_a_running_hook_can_name_is_refused(tiny):
    write("lab/scales.py", "SCALE = 2\n")
    plugin = plugin_with(ON_PATH, "name = 'scales'\nscales = importlib.import_module(name)\n")
    with pytest.raises(RunError, match="scales.py.*Load it at the top of the plugin"):
        train("mine", tiny, QUICK, plugins=plugin)


NETWORK = """
import timm
class Mine(Method): pass
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3)
    def forward_features(self, images):
        return self.conv(images).{}()
    def forward_head(self, maps):
        return maps.mean((2, 3))
@timm.models.register_model
def labnet(**options):
    return Net()
"""


@pytest.mark.filterwarnings("ignore:Overwriting labnet")
@pytest.mark.parametrize("trained", ["all", "head"])
def test_an_edit_to_a_registered_network_is_a_new_run(bench, tiny, trained):
    settings, runs = QUICK | {"backbone": "labnet", "train": trained}, []
    for activation in ("relu", "tanh"):  # They have the same tensors, so only the code tells them apart.
        plugin = write_plugin(NETWORK.format(activation))
        runs.append(train("fedavg", tiny, settings, plugins=plugin).loc["fedavg"])
    assert runs[0].run != runs[1].run and runs[0].model_sha256 != runs[1].model_sha256
    assert bench("report", "--results=results").out.count("labnet (the user's own code") >= 2


def test_features_from_another_kind_of_device_are_kept_apart(tiny):
    job = open_run("fedavg", tiny, {"train": "head"}).job
    on_cpu, elsewhere = (feature_cache(job, torch.device(kind)) for kind in ("cpu", "meta"))
    assert on_cpu.images_left() == 0 and elsewhere.images_left() == 105


@pytest.mark.slow
def test_an_edited_built_in_part_is_a_new_run_with_a_mark(tiny):
    shutil.copytree(Path(feddg_methods.__file__).parent, "edited/feddg_methods")
    paths = [str(Path("edited").absolute()), os.environ.get("PYTHONPATH", "")]

    def runs(file="__init__.py", old="", new=""):
        file = Path("edited/feddg_methods", file)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))
        arguments = ["--methods=fedavg,fedprox", *flags(tiny, rounds=1), "--targets=d", "--seeds=0"]
        code = "from feddg_bench.cli.main import main, app\nimport feddg_bench.reporting.report as r\n"
        code += "r.Report.plots = lambda self: []\nmain()"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        command = [sys.executable, "-B", "-c", code, "run", *arguments, "--jobs=1"]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return {line.split(",")[1]: line for line in report_file("runs.csv").read_text().splitlines()[1:]}

    shipped = train("fedavg,fedprox", tiny, QUICK, results="results/runs").run
    commented = runs("algorithms/fedprox.py", '"""Keeps local', '# A comment.\n    """Holds local')
    assert all(run in commented[name] for name, run in shipped.items())
    edited = runs("common/foreach.py", "\n\ndef ", "\n\nUNUSED = 1\n\n\ndef ")
    assert edited["fedavg"] == commented["fedavg"] and shipped["fedprox"] not in edited["fedprox [custom]"]


def test_a_plugin_gets_the_module_beside_it_and_not_an_earlier_plugins(tiny):
    found = []
    for folder, scale in {"first": 1, "second": 0}.items():
        write(f"{folder}/scales.py", f"SCALE = {scale}\n")
        write_plugin("import scales\n" + LOSS.format(SCALED.format("scales.SCALE")), f"{folder}/mine.py")
    for folder in ("first", "second", "first"):
        found.append(train("mine", tiny, QUICK, plugins=[f"{folder}/mine.py"]).model_sha256.iloc[0])
    assert found[0] == found[2] == train("fedavg", tiny, QUICK).model_sha256.iloc[0] != found[1]
    with pytest.raises(InputError, match="import both .*first/scales.py.* and .*second/scales.py"):
        train("mine", tiny, QUICK, plugins=["first/mine.py", "second/mine.py"])


def test_the_digests_of_the_shipped_source_are_current():
    from feddg_bench.config import shipped

    advice = "Run `make shipped`, and raise the version of each part whose results have changed."
    assert shipped.DIGESTS.read_text() == shipped.current_digests(), advice


SUITE = """format = 2
[[rows]]
recipe = "fedsr"
latex = '\\textsc{Theirs}'
[[rows]]
recipe = "fedavg"
"""


def test_every_output_marks_a_plugin_with_a_built_in_name(bench, tiny):
    plugin = write_plugin("class FedSR(Method): pass\nclass Other(Method):\n    title = 'FedProx'\n")
    Path("mine.toml").write_text(SUITE)
    arguments = ["--plugin", plugin, *flags(tiny, rounds=1), "--targets=d", "--seeds=0", "--jobs=1"]
    printed = bench("run", "--methods=fedavg,fedsr,other", *arguments).out
    assert "fedsr [custom]" in printed and "FedSR here is its user's own code" in printed
    assert "other [custom]" in printed and "fedavg [custom]" not in printed
    files = [file for file in Path("reports/runs").rglob("*") if file.suffix in (".tex", ".md", ".csv")]
    naming = [file for file in files if "fedsr" in file.read_text().lower()]
    assert len(naming) > 4 and [file for file in naming if "custom" not in file.read_text()] == []
    assert r"FedSR {[}custom{]} &" in report_file("report.tex").read_text()
    assert r"\textsc{Theirs} {[}custom{]} &" in bench("report", "--suite=mine.toml", "--format=latex").out
    assert "FedSR [custom]" in bench("report", "--suite=table1").out
    assert "fedsr [custom]" in bench("status").out
    assert "fedsr [custom]" in bench("list", "--plugin", plugin).out


BACKBONES = """
import copy
class Swap(Method):
    def build(self, model, setup):
        model.backbone = copy.deepcopy(model.backbone).requires_grad_(True)
        return model
class Thaw(Method):
    def build(self, model, setup):
        model.backbone.layer1.requires_grad_(True)
        return model
"""


def test_a_method_with_a_backbone_of_its_own_is_labelled_so(bench, tiny, no_plots):
    arguments = ["--plugin", write_plugin(BACKBONES), *flags(tiny, rounds=1, train="head")]
    bench("run", "--methods=fedavg,swap,thaw", *arguments, "--targets=d", "--seeds=0", "--jobs=1")
    together, alone = bench("report").out, bench("report", "--methods=swap").out
    assert "swap [own backbone]" in together and "thaw [own backbone]" in together
    assert "small-cnn except in rows marked [own backbone]" in together
    # 3·16·9 + 16·32·9 + 32·64·9 weights, and two for each of BatchNorm's channels.
    assert "23,696 of 23,696 parameters train" in together and "464 of 23,696 parameters" in together
    assert "small-cnn" not in alone and "train=head" not in alone
    assert list(feddg_bench.report().caveat.str.contains("own backbone")) == [False, True, True]


@pytest.mark.parametrize(
    ("recipes", "options"),
    [
        ("fedavg", {"vary": {"momentum": [0.5, 0.9]}}),
        ("fedavg,fedavg:optimizer=sgd", {"vary": {"momentum": [0.5, 0.9]}}),
        ("fedavg", {"settings": {"momentum": 0.5}}),
        ("fedavg:momentum=0.5", {}),
    ],
)
def test_momentum_is_refused_under_adam(tiny, recipes, options):
    settings = {"optimizer": "adamw"} | options.pop("settings", {})
    with pytest.raises(InputError, match="momentum.* no use .*optimizer=adamw"):
        train(recipes, tiny, settings, **options)


def test_every_preset_computes_in_fp32_and_skips_copies():
    from feddg_bench.config.layers import PRESETS, preset_settings

    assert {(each.precision, each.copies) for each in map(preset_settings, PRESETS)} == {("fp32", "skip")}
