"""The CLIP backbone and the text head, against open_clip's own transform and towers."""

import io
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors
import torch
from PIL import Image
from torch.testing import assert_close

import feddg_bench
from feddg_bench import InputError
from feddg_bench.data.images import UnreadableImage, decode
from feddg_bench.data.sources import list_images
from feddg_bench.launch.needs import run_memory
from feddg_bench.models.text import ClipText
from helpers import draw_tree, flags, last_model, load, open_run, record_of, train, write_plugin

CLASSES = ("cat", "dog", "snowy_owl")


def folder_of(clip):
    return Path(clip["backbone"].removeprefix("clip:"))


def noise(width, height, seed=0):
    coarse = np.random.RandomState(seed).randint(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


@pytest.fixture(scope="module")
def oblong(tmp_path_factory):
    root = draw_tree(tmp_path_factory.mktemp("oblong"), dict.fromkeys("abcd", 12), CLASSES)
    for seed, file in enumerate(sorted(root.rglob("*.png"))):
        noise(*[(48, 20), (21, 50)][seed % 2], seed).save(file)
    return root


def their_logits(source, files, texts):
    model, _, transform = open_clip.create_model_and_transforms(source)
    images = torch.stack([transform(Image.open(file)) for file in files])
    with torch.no_grad():
        return model.eval().get_logits(images, open_clip.tokenize(texts))[0]


@pytest.mark.parametrize("size", [(227, 227), (300, 97), (98, 301), (37, 40), (640, 427), (5, 900)])
def test_the_input_is_open_clips(size):
    content, image = io.BytesIO(), noise(*size)
    image.save(content, "PNG")
    theirs = open_clip.image_transform(224, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))(image)
    pixels, shape = decode(content.getvalue(), 224, cropped=True)
    assert torch.equal(torch.tensor(pixels).permute(2, 0, 1) / 255, theirs) and shape == (
        min(size),
        min(size),
    )


def test_a_strip_that_would_fill_the_memory_is_refused():
    content = io.BytesIO()
    noise(1, 5000).save(content, "PNG")
    with pytest.raises(UnreadableImage, match="too long a strip"):
        decode(content.getvalue(), 224, cropped=True)


@pytest.mark.parametrize("trained", ["adapter", "lora"])
def test_zero_shot_and_its_export_predict_as_open_clip_does(bench, clip, oblong, trained):
    shutil.copytree(folder_of(clip), "own")
    frame = train("zero-shot", oblong, clip | {"train": trained, "backbone": "clip:own"}, cache="cache")
    files = sorted((oblong / "d").rglob("*.png"))
    texts = ["a photo of a cat.", "a photo of a dog.", "a photo of a snowy owl."]
    expected = their_logits("local-dir:own", files, texts)
    counts = record_of(frame, "zero-shot").selected.counts["d"]
    assert counts.predicted == expected.argmax(1).bincount(minlength=3).tolist()
    losses = record_of(frame, "zero-shot").rounds[0].clients[0].global_loss
    validated = [i for i in load(oblong).items if (i.domain, i.split) == ("a", "val")]
    labels = torch.tensor([CLASSES.index(item.label) for item in validated])
    logits = their_logits("local-dir:own", [item.path for item in validated], texts)
    assert losses == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-3)

    bench("export", "--results", "results", "--out", "model.safetensors")
    for folder in ("own", "cache"):
        shutil.rmtree(folder)
    model = feddg_bench.load_model("model.safetensors")
    assert model.predict(files) == [CLASSES[label] for label in expected.argmax(1)]
    pixels = np.stack([decode(file.read_bytes(), 16, cropped=True)[0] for file in files])
    assert_close(model(torch.tensor(pixels).permute(0, 3, 1, 2) / 255), expected, atol=2e-3, rtol=0)
    with safetensors.safe_open("model.safetensors", "pt") as file:
        assert "centre crop" in file.metadata()["preprocessing"]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("promptfl", {}),
        ("fedclip", {}),
        ("fedprox+ga", {"train": "lora"}),
        ("fedavg", {"head": "linear", "train": "all", "val_share": 0.3}),
    ],
)
def test_an_exported_model_scores_as_its_run_did(bench, clip, tiny, recipe, settings, no_plots):
    frame = train(recipe, tiny, clip | settings)
    bench("export", "--results", "results", "--out", "model.safetensors")
    files = sorted((tiny / "d").rglob("*.png"))
    predicted = feddg_bench.load_model("model.safetensors").predict(files)
    counts = record_of(frame, recipe).selected.counts["d"]
    assert [predicted.count(name) for name in ("cat", "dog", "owl")] == counts.predicted
    assert sum(name == file.parent.name for name, file in zip(predicted, files, strict=True)) == sum(
        counts.correct
    )


def test_diagnose_restores_a_clip_model(bench, clip, tiny, no_plots):
    train("promptfl", tiny, clip | {"val_share": 0.3})
    assert "promptfl" in bench("diagnose", "--results", "results", "--out", "out").out


def test_lora_changes_only_low_rank_factors(clip, tiny):
    frame = train("fedavg", tiny, clip | {"train": "lora", "lora_rank": 2})
    state = last_model(frame, "fedavg")
    assert sorted(tuple(tensor.shape) for tensor in state.values()) == [(2, 16), (48, 2)]
    assert all(tensor.any() for tensor in state.values())


def test_cached_and_uncached_runs_agree(clip, oblong):
    plugin = write_plugin("class Mine(Method):\n    needs_pixels = True\n")
    frame = train("fedavg,mine", oblong, clip, plugins=plugin)
    assert_close(last_model(frame, "mine"), last_model(frame, "fedavg"), atol=1e-4, rtol=0)


def test_text_cut_after_its_end_gives_open_clips_features_and_passes_gradients(clip, tiny):
    text = ClipText(open_run("fedavg", tiny, clip).job.backbone_weights)
    texts = ["", "a dog", "a much longer text, of a snowy owl in winter."]
    theirs = open_clip.create_model(f"local-dir:{folder_of(clip)}").eval()
    expected = theirs.encode_text(open_clip.tokenize(texts), normalize=True)
    sequences = [text.embed(each).requires_grad_() for each in texts]
    assert_close(text.encode(sequences), expected, atol=1e-5, rtol=0)
    text.encode(sequences)[1, 0].backward()
    expected[1, 0].backward()
    tokens = open_clip.tokenize(texts)[1, 1:3]
    assert_close(sequences[1].grad, theirs.token_embedding.weight.grad[tokens], atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for scale in (1, 1, 2):
            remembered = text.encode([scale * sequences[1]])
            with torch.enable_grad():
                assert_close(remembered, text.encode([scale * sequences[1]]))


def test_no_tower_is_loaded_once_the_features_are_stored(clip, tiny, monkeypatch):
    train("zero-shot,fedclip", tiny, clip)

    def refuse(*_):
        raise AssertionError("a tower was loaded")

    for name in ("models.text.text_tower", "models.build.frozen_backbone", "models.features.frozen_backbone"):
        monkeypatch.setattr(f"feddg_bench.{name}", refuse)
    assert len(train("zero-shot,fedclip+ga", tiny, clip, seeds=1)) == 2


def test_a_method_that_reaches_for_the_tower_is_planned_with_it(clip, tiny):
    plugin = write_plugin(
        "class Mine(Method):\n    def build(self, model, setup):\n        return model.requires_grad_(True)\n"
    )
    run = open_run("mine", tiny, clip, plugins=[plugin])
    assert not run.job.features and "backbone.visual.proj" in run.task.replica.trainable


def test_a_folder_is_known_by_its_content(bench, clip, tiny, no_plots):
    shutil.copytree(folder_of(clip), "my models/copy")
    Path("my models/copy/README.md").write_text("No part of the model.")
    Path("my models/run.toml").write_text('backbone = "clip:copy"')
    rest = {name: value for name, value in clip.items() if name != "backbone"}
    frame = train("fedavg", tiny, rest, config="my models/run.toml")
    assert frame.run["fedavg"] == train("fedavg", tiny, clip, results="other").run["fedavg"]
    assert "models" not in record_of(frame, "fedavg").model_dump_json()
    assert len(feddg_bench.report("results", where={"backbone": "clip:my models/copy"})) == 1
    shutil.rmtree("my models")
    assert (
        "Put the folder with clip:sha256:"
        in bench("export", "--results", "results", "--out", "m", expect=2).err
    )


def test_class_names_reach_the_prompt_the_id_and_the_command(bench, clip, no_plots):
    data = draw_tree(Path("numbered"), dict.fromkeys("abd", 9), ("1", "2", "n02123045"))
    command = ["run", "--methods", "fedavg", *flags(data, **clip), "--jobs", "1", "--targets", "d"]
    assert "these are no words: 1, 2, n02123045" in bench(*command, expect=2).err
    Path("names.csv").write_text("1,red fox\n2,dog\nn02123045,cat\n")
    shown = bench(*command, "--class-names", "names.csv", "--seeds", "0,1")
    pairs = "1: 'a photo of a red fox.', 2: 'a photo of a dog.', n02123045: 'a photo of a cat.'"
    assert pairs in shown.err and "given the names red fox; dog; cat" in shown.out
    assert "CLIP may have seen these images" in shown.out and "Add the recipe zero-shot" in shown.out

    runs = sorted(Path("results/runs").glob("*/record.json"))
    runs[0].unlink()
    filling = next(line for line in bench("report").raw.splitlines() if "bench run" in line)
    bench(*shlex.split(filling)[1:], "--jobs", "1")
    assert sorted(Path("results/runs").glob("*/record.json")) == runs

    Path("names.csv").write_text("1,wolf\n2,dog\nn02123045,cat\n")
    assert "of which 0 are done" in bench(*command, "--class-names", "names.csv", "--seeds", "0").err
    Path("names.csv").write_text("1,Dog\n2,dog\nn02123045,cat\n")
    assert "1 and 2 both read as 'dog'" in bench(*command, "--class-names", "names.csv", "--dry-run").err


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("fedavg", {"prompt": "a photo"}, "needs {} once"),
        ("fedavg:prompt={} or {}", {}, "needs {} once"),
        ("fedavg", {"prompt": "very " * 75 + "{}"}, "has 76 tokens, and CLIP reads at most 75"),
        ("promptfl:context=74", {}, "has 76 tokens"),
        ("promptfl:context=prompt:prompt={}", {}, "no words before"),
        ("fedavg", {"head": "linear", "prompt": "a {}"}, "prompt has no use with head=linear"),
        ("fedavg:prompt=a {}", {"head": "linear"}, "no use with head=linear"),
        ("fedavg", {"train": "head"}, "nothing to train"),
        ("fedavg", {"head_lr_factor": 3}, "head_lr_factor has no use"),
        ("fedavg", {"backbone": "small-cnn"}, "head=text needs a backbone=clip:REPO"),
        ("fedavg", {"pretrained": False}, "pretrained has no use"),
        ("fedavg", {"backbone": "clip:./absent"}, "does not exist"),
        ("fedavg", {"backbone": "clip:."}, "open_clip_config.json"),
        ("fedavg", {"backbone": "clip:ViT-B-32"}, "neither a folder nor a hub repository"),
        ("fedclip", {"head": "linear"}, "needs CLIP, with head=text"),
        ("fedclip", {"train": "lora"}, "leaves CLIP frozen"),
        ("zero-shot+ga", {}, "Drop the weighting"),
        ("fediir", {}, "text head is frozen"),
        ("moon:projection=8", {}, "would replace the text head"),
        ("fedavg+t3a", {}, "linear head"),
    ],
)
def test_what_cant_work_is_refused_before_training(clip, tiny, recipe, settings, cause):
    with pytest.raises(InputError) as refusal:
        train([recipe], tiny, clip | settings)
    assert cause in str(refusal.value) and not Path("results").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder, _: (folder / "open_clip_model.safetensors").unlink(), "can't load the model"),
        (
            lambda folder, _: (folder / "open_clip_model.safetensors").write_bytes(b"cut"),
            "can't load the model",
        ),
        (lambda _, config: config["model_cfg"]["text_cfg"].update(no_causal_mask=True), "no_causal_mask"),
        (lambda _, config: config.update(preprocess_cfg={"resize_mode": "squash"}), "not a centre crop"),
    ],
)
def test_a_folder_is_never_used_with_other_weights_or_input(clip, tiny, damage, cause):
    folder = shutil.copytree(folder_of(clip), Path("own"))
    config = json.loads((folder / "open_clip_config.json").read_text())
    damage(folder, config)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        train("zero-shot", tiny, clip | {"backbone": "clip:own"})


def test_without_the_extra_the_error_gives_the_command(clip, tiny, monkeypatch):
    monkeypatch.setattr("feddg_bench.models.clip.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[clip\]'"):
        train("zero-shot", tiny, clip)


@pytest.mark.slow
def test_the_real_clip_classifies_pacs_as_open_clip_does(pacs):
    chosen = list_images("pacs", pacs, Path("cache")).items[::200]
    for number, item in enumerate(chosen):
        (folder := Path("few", item.domain, item.label)).mkdir(parents=True, exist_ok=True)
        shutil.copy(item.path, folder / f"{number}{Path(item.path).suffix}")
    options = {
        "dataset": "few",
        "preset": "clip",
        "targets": "sketch",
        "seeds": 0,
        "jobs": 1,
        "device": "cpu",
    }
    frame = feddg_bench.run("zero-shot", results="results", settings={"val_share": 0.3}, **options)
    record, files = record_of(frame.set_index("recipe"), "zero-shot"), sorted(Path("few/sketch").glob("*/*"))
    texts = [f"a photo of a {name}." for name in record.spec.data.classes]
    expected = their_logits(record.spec.settings.backbone.replace("clip:", "hf-hub:", 1), files, texts)
    assert record.selected.counts["sketch"].predicted == expected.argmax(1).bincount(minlength=7).tolist()
    assert record.selected.accuracy > 60


def test_a_worker_on_cached_features_is_not_sized_for_training_the_towers(clip, tiny):
    job = open_run("fedclip", tiny, clip).job
    with Path("as-large-as-vit-b-32").open("wb") as file:
        file.truncate(605_000_000)
    real = job.spec.settings.model_copy(update={"image_size": 224, "batch_size": 32})
    changes = {"backbone_weights": Path(file.name), "spec": job.spec.model_copy(update={"settings": real})}
    assert run_memory(job.model_copy(update=changes)) < 5e9


def test_another_image_size_resamples_the_positions_and_says_so(clip, tiny, logged):
    assert train("fedavg", tiny, clip | {"image_size": 32}).state.iloc[0] == "done"
    assert "its positions are resampled for 32" in "".join(logged)
