"""The feature cache: it changes no result, survives kills and damage, and never hides a method's work."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.testing import assert_close

import feddg_bench
from feddg_bench import RunError
from feddg_bench.engine.execute import execute
from feddg_bench.engine.loop import Loop
from feddg_bench.engine.run import feature_cache
from feddg_bench.errors import NeedsPixels
from feddg_bench.models.features import FeatureCache
from feddg_bench.store.runs import run_folders
from helpers import (
    ROOT,
    flags,
    last_model,
    open_run,
    outcomes,
    plan_of,
    record_of,
    start,
    train,
    write_plugin,
)

ADAPTER = {"train": "adapter"}
CPU = torch.device("cpu")


def chunks():
    return sorted(Path("cache").glob("features/*/*.f32"))


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the chunks that went through the backbone."""
    sizes, features_of = [], FeatureCache._features_of
    monkeypatch.setattr(
        FeatureCache, "_features_of", lambda *call: sizes.append(len(call[1])) or features_of(*call)
    )
    return sizes


@pytest.mark.parametrize(
    "settings",
    [
        ADAPTER | {"backbone": "test_vit", "image_size": 32},
        {"train": "head", "augmentation": "paper", "views": 3, "clients_per_round": 2},
    ],
)
def test_cached_and_uncached_runs_agree_to_rounding(tiny, monkeypatch, computed, settings):
    recipes = "fedsr+ga,fediir,fedsam,scaffold+arfl"
    cached = train(recipes, tiny, settings, cache="cache", seeds="0,1").query("seed == 1")
    assert sum(computed) == 105 * (1 + settings.get("views", 0))
    monkeypatch.setattr("feddg_bench.study.datasets.feature_files", lambda *_: None)
    uncached = train(recipes, tiny, settings, results="uncached", seeds=1)
    assert list(cached.run) == list(uncached.run)
    for recipe in cached.index:
        assert_close(
            last_model(cached, recipe), last_model(uncached, recipe, "uncached"), atol=1e-4, rtol=1e-3
        )
        assert record_of(cached, recipe).frozen == record_of(uncached, recipe, "uncached").frozen
    assert cached[["accuracy", "bytes_up", "bytes_down"]].equals(
        uncached[["accuracy", "bytes_up", "bytes_down"]]
    )


def test_an_image_has_just_its_fixed_views(tiny):
    run = open_run("am", tiny, {"train": "head", "augmentation": "paper", "views": 2})
    data = run.clients(None).view("train", 0, 0, run.task.optimizers(0), {}).data
    batch = next(data.scan())
    seen = torch.stack([data.transform(batch).images[0] for _ in range(20)]).unique(dim=0)
    assert len(seen) == 2 and not any(torch.equal(view, batch.images[0]) for view in seen)


def test_a_run_that_reads_it_builds_no_backbone(tiny, monkeypatch):
    job = open_run("fedsr", tiny, ADAPTER).job
    monkeypatch.delattr("feddg_bench.models.build._frozen_backbone")
    assert execute(job).state == "done"


def test_the_key_holds_the_weights_the_size_and_the_precision(tiny):
    torch.save(open_run("fedavg", tiny).task.replica.network.backbone.state_dict(), "other.pth")
    changes = [
        {},
        {"train": "head", "lr": 0.5},
        {"weights": "other.pth"},
        {"image_size": 12},
        {"precision": "bf16"},
    ]
    folders = [feature_cache(open_run("fedavg", tiny, ADAPTER | each).job, CPU).folder for each in changes]
    assert folders[0] == folders[1] and len(set(folders)) == 4


@pytest.mark.parametrize("harm", ["flip", "cut", "swap", "delete"])
def test_damage_is_noticed_and_only_that_is_computed_again(tiny, computed, harm):
    train("fedavg", tiny, ADAPTER, cache="cache", results="before")
    victim, other = chunks()[:2]
    content = victim.read_bytes()
    harmed = {"flip": bytes([content[0] ^ 1]) + content[1:], "cut": content[:2], "swap": other.read_bytes()}
    victim.write_bytes(harmed[harm]) if harm in harmed else victim.unlink()
    (joined,) = Path("cache").glob("features/*/*.joined")
    harmed = {"flip": bytes([content[0] ^ 1]) + joined.read_bytes()[1:], "cut": content[:2], "swap": content}
    joined.write_bytes(harmed[harm]) if harm in harmed else joined.unlink()
    computed.clear()
    train("fedavg", tiny, ADAPTER, cache="cache")
    assert len(computed) == 1 and victim.read_bytes() == content and outcomes("results") == outcomes("before")


def test_workers_fill_it_together_and_compute_each_chunk_once(tiny, computed, monkeypatch):
    monkeypatch.setattr("feddg_bench.models.features._IMAGES_PER_CHUNK", 4)
    job = open_run("fedavg", tiny, ADAPTER).job
    job = job.model_copy(update={"features": job.features.model_copy(update={"folder": Path("cache")})})
    computed.clear()
    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(lambda _: feature_cache(job, CPU).open(), range(3)))
    assert sum(computed) == 105
    assert all(torch.equal(table._features, tables[0]._features) for table in tables)


def test_a_kill_while_caching_loses_only_the_chunk_in_hand(tiny, computed):
    killer = write_plugin(
        "from feddg_bench import Observer\nfrom feddg_bench.models.features import FeatureCache\n"
        "class Idle(Observer): pass\nreal = FeatureCache._features_of\n"
        "def dying(cache, *arguments):\n    if len(list(cache.folder.glob('*.f32'))) == 3:\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n    return real(cache, *arguments)\n"
        "FeatureCache._features_of = dying\n"
    )
    words = ["--methods", "fedavg", "--plugin", killer, "--cache", "cache", "--jobs", "1"]
    assert start("run", *words, *flags(tiny, **ADAPTER)).wait() == -signal.SIGKILL
    train("fedavg", tiny, ADAPTER, cache="cache")
    assert computed == [24] and len(chunks()) == 4


PIXEL_USERS = """
class Flipping(Method):
    def augment(self, model, batch, client):
        return batch._replace(images=batch.images.flip(3))
class Tapping(Method):
    def loss(self, model, batch, client):
        with model.tapped({"layer1": torch.tanh}):
            return super().loss(model, batch, client)
class Hooking(Method):
    def build(self, model, setup):
        for layer in model.backbone.children():
            layer.register_forward_hook(lambda *call: 2 * call[-1])
        return model
class Thawing(Method):
    def build(self, model, setup):
        return model.requires_grad_()
class Late(Flipping):
    def augment(self, model, batch, client):
        return super().augment(model, batch, client) if client.round == 3 else batch
class Declared(Late):
    needs_pixels = True
class Doubling(Method):
    def augment(self, model, batch, client):
        images, labels = (torch.cat([each, each[:2]]) for each in (batch.images, batch.labels))
        return batch._replace(images=images, labels=labels)
class Mirror(Stage):
    def predict(self, model, batches):
        return (model(images.flip(3).flip(3)) for images in batches)
"""


def test_methods_that_need_pixels_or_layers_run_without_it_and_the_plan_says_so(tiny, logged):
    plugin = write_plugin(PIXEL_USERS)
    uncached = ["am", "declared", "elcfs", "flipping", "harmofl", "hooking", "tapping", "thawing"]
    frame = train([*uncached, "doubling", "fedavg", "mirror"], tiny, ADAPTER | {"rounds": 4}, plugins=plugin)
    assert frame.model_sha256.nunique() == 10 and frame.accuracy["fedavg+mirror"] == frame.accuracy["fedavg"]
    assert re.findall(r"(\w+) runs without cached features", " ".join(logged)) == uncached
    # Four rounds of 3 × 2 steps of 8, with 9 validation images twice and the target's 24. Then the target.
    assert (
        f"at least {4 * (48 + 18 + 24) + 24} images through the backbone, where the cache takes 105"
        in " ".join(logged)
    )
    with pytest.raises(RunError, match="Set needs_pixels = True"):
        train("late", tiny, ADAPTER | {"rounds": 4}, plugins=plugin)


def test_a_method_with_nothing_to_train_is_not_fedavg_in_silence(tiny, logged):
    for kind, warned in (("adapter", False), ("head", True)):
        train("fedcoral", tiny, {"train": kind}, plugins=ROOT / "examples/fedcoral.py")
        assert any("fedcoral trained the same model as fedavg" in line for line in logged) == warned


def test_a_batch_holds_its_own_features_and_nothing_else(tiny):
    run = open_run("fedavg", tiny, ADAPTER)
    batch = next(run.clients(None).view("train", 0, 0, run.task.optimizers(0), {}).data.batches())
    assert batch.images.features.untyped_storage().nbytes() == 8 * 64 * 4
    uses = [
        lambda x: x[0],
        lambda x: x[:, :1],
        lambda x: 1 - x,
        torch.zeros_like,
        lambda x: torch.cat([x, x], 1),
    ]
    for use in uses:
        with pytest.raises(NeedsPixels):
            use(batch.images)


@pytest.mark.parametrize("recipe", ["fedsr", "scaffold"])
def test_cached_runs_conform(recipe):
    assert feddg_bench.check_conformance(f"{recipe}+ga", settings=ADAPTER) is None


@pytest.mark.parametrize("most_bytes", [2**26, 60_000])
def test_a_quick_run_resumes_from_its_last_written_round(tiny, monkeypatch, most_bytes):
    settings, play, clock = ADAPTER | {"rounds": 6}, Loop.play, [0]

    def four_seconds_a_round(loop, r):
        clock[0] += 4
        if r == 5:
            raise KeyboardInterrupt
        return play(loop, r)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "play", four_seconds_a_round)
        fake = SimpleNamespace(monotonic=lambda: clock[0], perf_counter=lambda: 0)
        patch.setattr("feddg_bench.store.checkpoint.time", fake)
        patch.setattr("feddg_bench.store.checkpoint._MOST_UNWRITTEN_BYTES", most_bytes)
        train("scaffold+ga", tiny, settings)
    assert run_folders(Path("results"))[0].rounds_done() == 3
    train("scaffold+ga", tiny, settings)
    train("scaffold+ga", tiny, settings, results="unbroken")
    assert outcomes("results") == outcomes("unbroken")


def test_a_reference_row_is_not_taken_for_a_method_without_effect(tiny, logged):
    assert train("single-source", tiny, {"train": "adapter"}).state.iloc[0] == "done"
    assert not [line for line in logged if "the same model as" in line]


def test_the_disk_is_counted_before_any_feature_is_computed(tiny, bench, computed, monkeypatch):
    words = [
        "run",
        "--methods=fedavg",
        "--cache=cache",
        *flags(tiny, **ADAPTER, views=9, augmentation="paper"),
    ]
    assert re.search(r"features of 1,050 images .* 537.60 kB of disk", bench(*words, "--dry-run").out)
    computed.clear()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2 * 1050 * 64 * 4 - 1))
    assert "to cache the features" in bench(*words, expect=2).err and not computed


WIDE = """
from feddg_bench import Backbone

class Wide(Backbone):
    def build(self):
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(105), torch.nn.Flatten())
"""

READS_ALL_FEATURES = """
import sys, torch
from feddg_bench.engine.jobs import Job
from feddg_bench.engine.run import Run
table = Run(Job.model_validate_json(sys.argv[1]), torch.device("cpu")).table
images = torch.arange(len(table.labels))
for view in range(int(sys.argv[2]) + 1):
    table.views(images, torch.full_like(images, view))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a process's share of memory.")
def test_two_workers_share_one_copy_of_the_features(tiny):
    def memory_and_features(views):
        settings = {"backbone": "wide", "train": "head", "views": views, "augmentation": "crop"}
        job = plan_of(["fedavg"], tiny, settings, plugins=[write_plugin(WIDE)], cache="cache").jobs[0]
        feature_cache(job, CPU).fill(1)
        command = [sys.executable, "-c", READS_ALL_FEATURES, job.model_dump_json(), str(views)]
        workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
        assert all(worker.stdout.readline() for worker in workers)
        memory = sum(psutil.Process(worker.pid).memory_full_info().pss for worker in workers)
        for worker in workers:
            worker.communicate()
        return memory, job.feature_bytes

    (before, few), (after, many) = memory_and_features(3), memory_and_features(39)
    print(f"{(after - before) / 1e6:.0f} MB more memory for {(many - few) / 1e6:.0f} MB more features.")
    assert many == 10 * few and 0.7 < (after - before) / (many - few) < 1.3
