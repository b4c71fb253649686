"""`bench inspect` and `feddg_bench.predictions`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix

import feddg_bench
from feddg_bench import InputError
from feddg_bench.engine.flatness import rise_in_loss
from feddg_bench.results.inspection import calibration_error
from helpers import ROOT, open_run, train

RESULTS = "results/runs"


def accuracies(frame, role):
    own = frame[frame.role == role]
    return (100 * (own.label == own.predicted)).groupby(own.run, sort=False).mean()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("fedsr+ga", {}),
        ("fedbn+tent", {"clients_per_domain": 2}),
        ("fedavg+t3a", {"train": "adapter", "precision": "bf16"}),
        ("am", {"train": "head", "val_share": 0.3}),
        ("fedsam+swa", {"freeze": "layer1", "swa.start": 0.3}),
    ],
)
def test_the_predictions_give_the_records_accuracy(tiny, recipe, settings, logged):
    runs = train(recipe, tiny, settings, results=RESULTS, seeds="0,1")
    frame = feddg_bench.predictions(runs.index[0])
    assert list(frame.columns) == ["run", "path", "domain", "role", "label", "predicted", "confidence"]
    assert list(accuracies(frame, "target")) == pytest.approx(list(runs.accuracy))
    assert set(frame[frame.role == "val"].domain) == {"a", "b", "c"}
    assert all(
        path.startswith(f"{domain}/{label}/")
        for path, domain, label in frame[["path", "domain", "label"]].values
    )
    assert not [line for line in logged if "in its record" in line]


@pytest.fixture
def inspected(tiny, bench):
    train("fedavg,fedavg+dsbn", tiny, {"rounds": 1}, results=RESULTS)
    before = {file: file.read_bytes() for file in Path(RESULTS).rglob("*") if file.is_file()}
    bench("inspect", "--methods=fedavg,dsbn", "--out=out")
    assert {file: file.read_bytes() for file in Path(RESULTS).rglob("*") if file.is_file()} == before
    return pd.read_csv("out/predictions.csv"), pd.read_csv("out/inspected.csv").set_index("recipe")


@pytest.mark.slow
def test_the_files_and_pictures_agree_with_an_exported_model(inspected, tiny, bench):
    frame, index = inspected
    own = frame[frame.run == index.run["fedavg"]]
    bench("export", "--methods=fedavg")
    model, arrays = feddg_bench.load_model("model.safetensors"), np.load(f"out/{index.arrays['fedavg']}")
    assert model.predict([tiny / path for path in own.path]) == list(own.predicted)
    assert list(arrays["classes"][arrays["logits"].argmax(1)]) == list(own.predicted)
    with torch.no_grad():
        assert np.allclose(
            model.network.head(torch.from_numpy(arrays["features"])), arrays["logits"], atol=1e-5
        )
    assert "features" not in np.load(f"out/{index.arrays['fedavg+dsbn']}")

    def drawn(name):
        (file,) = Path("out/plots").glob(f"*-d-{name}.csv")
        assert Image.open(file.with_suffix(".png")).width == 650
        return pd.read_csv(file).query("recipe == 'fedavg'")

    target = own[own.role == "target"]
    counts = confusion_matrix(target.label, target.predicted)
    assert list(drawn("confusion").images) == list(counts[counts > 0])
    wrong = target[target.label != target.predicted].sort_values("confidence", ascending=False)
    assert len(wrong) and list(drawn("mistakes").path) == list(wrong.path[:18])
    assert list(drawn("clients")["mean"]) == pytest.approx(
        list((100 * (own.label == own.predicted)).groupby(own.domain).mean())
    )
    assert (
        drawn("reliability").images.sum() == 24
        and len(drawn("tsne")) == len(own)
        and len(drawn("flatness")) == 5
    )
    assert str(tiny) not in "".join(file.read_text() for file in Path("out").rglob("*.csv"))


def test_the_calibration_error_by_hand():
    # Four images at 90% of which two are right, and one at 50% that is.
    images = pd.DataFrame(
        {"label": list("aaaaa"), "predicted": list("aabba"), "confidence": [0.9] * 4 + [0.5]}
    )
    assert calibration_error(images) == pytest.approx((4 * 40 + 50) / 5)


def test_flatness_repeats_leaves_the_model_and_tells_a_sharper_one(tiny):
    run = open_run("fedavg", tiny, {"train": "head"})
    model = run.task.replica.copy_with(run.train().server.model)
    before = model.head.weight.clone()
    first = rise_in_loss(run, model)
    assert first.equals(rise_in_loss(run, model)) and torch.equal(model.head.weight, before)
    with torch.no_grad():
        model.head.weight *= 10
    assert rise_in_loss(run, model).rise.abs().mean() > 3 * first.rise.abs().mean() > 0


def test_it_reads_the_feature_cache(tiny, monkeypatch):
    train("fedsr", tiny, {"train": "adapter"}, results=RESULTS)
    monkeypatch.delattr("feddg_bench.models.features.FeatureCache._features_of")
    monkeypatch.delattr("feddg_bench.data.table.ImageTable._read")
    assert len(feddg_bench.predictions("fedsr")) == 24 + 9


def test_a_search_shows_its_winner_and_a_shared_training_each_target(tiny):
    options = {"dataset": tiny, "preset": "demo", "seeds": [0], "jobs": 1, "settings": {"rounds": 1}}
    runs = feddg_bench.tune("fedavg", trials=3, sources="a,b", **options)
    frame = feddg_bench.predictions("fedavg")
    assert set(frame.run) == set(runs.run) and not frame.path.duplicated().any()
    assert set(frame[frame.role == "target"].domain) == {"c", "d"}


def test_what_is_missing_is_named(tiny):
    shutil.copytree(tiny, "moved")
    plugin = ROOT / "examples/fedcoral.py"
    train("fedcoral", "moved", {"rounds": 1}, results=RESULTS, plugins=plugin)
    train("fedavg", "moved", {"rounds": 1}, results=RESULTS, keep_models="none")
    with pytest.raises(InputError, match="no stored model"):
        feddg_bench.predictions("fedavg")
    with pytest.raises(InputError, match="needs the plugin of 'fedcoral'"):
        feddg_bench.predictions("fedcoral")
    shutil.rmtree("moved")
    assert len(feddg_bench.predictions("fedcoral", plugins=plugin, data=tiny))
