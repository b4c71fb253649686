"""Checkpoints as other tools save them, and timm's names for weights."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
from collections import UserDict, defaultdict
from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

from feddg_bench import InputError, load_model, read_weights
from feddg_bench.config.settings import Settings
from feddg_bench.models.backbones import SmallCNN, fetch_weights, full_name, normalization
from helpers import open_run, plan_of, train
from hub import Handler, serving

STATE, OTHER = SmallCNN().state_dict(), SmallCNN().state_dict()


class EasyDict(dict):
    pass


class Runs:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def fetched(path="start.pth", backbone="small-cnn", size=32):
    settings = Settings(backbone=backbone, weights=Path(path), image_size=size)
    return safetensors.torch.load_file(fetch_weights(settings, Path("cache")))


def loaded(content, **options):
    torch.save(content, "start.pth", **options)
    return fetched()


@pytest.mark.parametrize(
    "content",
    [
        under("_orig_mod.module."),
        {"net": under("backbone.") | {"head.weight": torch.ones(2)}, "optimizer": {0: [torch.ones(1)]}},
        {"model": {"encoder": STATE}, "best": np.float64(0.5), "curve": np.ones(3), "out": Path("runs")},
        [3, STATE],
        STATE | {"projector.0.weight": torch.ones(2)},
        {"state_dict": under("module.encoder_k.", OTHER) | under("module.encoder_q.")},
        {"state_dict_ema": OTHER, "state_dict": STATE, "args": argparse.Namespace(lr=0.1)},
        {"model_dict": under("featurizer.network.") | under("network.0.network.")},
        EasyDict(weights=STATE, config=EasyDict(lr=1), log=defaultdict(list, a=[1]), more=UserDict(a=1)),
    ],
)
def test_the_backbone_is_found_wherever_it_is(content):
    assert_close(loaded(content), dict(STATE), atol=0, rtol=0)


def test_the_format_before_pytorch_1_6_with_a_namespace():
    content = {"model": under("module."), "args": argparse.Namespace(lr=0.1), "best": np.float32(1)}
    assert_close(loaded(content, _use_new_zipfile_serialization=False), dict(STATE))
    assert_close(read_weights(Path("start.pth")), dict(STATE))


def test_a_choice_among_copies_and_unused_tensors_are_told(logged):
    loaded({"ema": OTHER, "net": STATE | {"projector.weight": torch.ones(2)}})
    assert "The one under 'net.' is used" in logged[0] and "not used: projector.weight" in logged[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student": STATE, "teacher": OTHER}, "several copies .* 'student.', 'teacher.'"),
        (under("net.", STATE | {"layer1.0.weight": torch.ones(8)}), r"'net.'.*layer1.0.weight is \[8\], not"),
        (STATE | {"layer2.3.weight": torch.ones(8)}, "layer2.3.weight has no place"),
        (STATE | {"layer4.0.weight": torch.ones(8)}, "layer4.0.weight has no place"),
        ({"gpt": {"wte": torch.ones(5, 2)}}, r"holds 1 tensor\(s\), such as gpt.wte \[5, 2\]"),
        ({"epoch": 3, "model": torch.nn.Linear(2, 2)}, "the keys epoch, model, but no tensors"),
    ],
)
def test_a_refusal_shows_what_the_file_holds(content, message):
    with pytest.raises(InputError, match=message):
        loaded(content)


def test_a_file_that_is_no_checkpoint_is_not_blamed_on_safety():
    torch.save(STATE, "whole.pth")
    for content, start in (
        (b"version https://git-lfs", "version"),
        (Path("whole.pth").read_bytes()[:900], "PK"),
    ):
        Path("start.pth").write_bytes(content)
        with pytest.raises(InputError, match=f"is cut short, or .* starts with b'{start}"):
            fetched()


def test_a_files_code_never_runs():
    for extra in (Runs(subprocess.call, ["mkdir", "ran"]), Runs(eval, "open('ran', 'w')")):
        assert_close(loaded({"state_dict": STATE, "extra": extra}), dict(STATE))
    with pytest.raises(InputError, match="needs the code of .*mkdir"):
        loaded({"state_dict": STATE, "extra": Runs(os.mkdir, "ran")})
    assert not Path("ran").exists() and not [
        g for g in torch.serialization.get_safe_globals() if "StandIn" in str(g)
    ]


def test_damaged_cached_weights_are_made_again():
    loaded(STATE)
    [file] = Path("cache").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-9000] + bytes(9000))
    assert_close(fetched(), dict(STATE), atol=0, rtol=0)


def named(backbone):
    return full_name(Settings(backbone=backbone))


def test_a_hub_name_is_its_registered_weights_or_gets_no_hint_at_others():
    assert (
        named("hf-hub:timm/resnet18.tv_in1k") == named("hf_hub:timm/resnet18.tv_in1k") == "resnet18.tv_in1k"
    )
    for name, fetch in {
        "hf-hub:someone/resnet18.tv_in1k": "someone/resnet18.tv_in1k --local-dir",
        "hf-hub:timm/resnet18.tv_in1k@v2": "timm/resnet18.tv_in1k --revision v2",
        "microsoft/resnet-50": "microsoft/resnet-50",
    }.items():
        with pytest.raises(InputError, match=f"`hf download {fetch}") as refusal:
            named(name)
        assert "Did you mean" not in str(refusal.value)


def test_the_hint_for_a_local_folder_loads_what_timm_loads():
    model = timm.create_model("test_resnet")
    Path("my model").mkdir()
    timm.models._hub.save_for_hf(model, "my model", safe_serialization="both")
    with pytest.raises(InputError, match="same weights") as refusal:
        named("local-dir:my model")
    hinted = dict(
        word.split("=") for word in shlex.split(str(refusal.value).split("same weights: ")[1])[1::2]
    )
    theirs = timm.create_model("local-dir:my model", pretrained=True, num_classes=0)
    assert_close(fetched(hinted["weights"], hinted["backbone"]), dict(theirs.state_dict()), atol=0, rtol=0)
    assert list(normalization(Settings(**hinted), None)["mean"]) == list(theirs.pretrained_cfg["mean"])

    config = json.loads(Path("my model/config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
    Path("my model/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="normalises images as no registered"):
        named("local-dir:my model")
    shutil.rmtree("my model")
    with pytest.raises(InputError, match="does not exist"):
        named("local-dir:my model")


@pytest.mark.parametrize("backbone", ["test_resnet.r160_in1k", "clip:someone/gated"])
def test_a_gated_model_asks_for_a_token(monkeypatch, backbone):
    def gated(request):
        request.send_response(401)
        request.send_header("X-Error-Code", "GatedRepo")
        request.send_header("Content-Length", "0")
        request.end_headers()

    monkeypatch.setattr(Handler, "do_HEAD", gated)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    with serving("pacs", [b""]), pytest.raises(InputError, match=f"{backbone} are gated.*HF_TOKEN"):
        fetch_weights(Settings(backbone=backbone, pretrained=True), Path("cache"))


@pytest.mark.parametrize("prefix", ["", "module.encoder."])
def test_a_vit_of_another_size_is_loaded_as_timm_loads_it(prefix):
    state = timm.create_model("test_vit").state_dict()
    torch.save(state, "plain.pth")
    overlay = {"file": "plain.pth"}
    theirs = timm.create_model("test_vit", True, pretrained_cfg_overlay=overlay, img_size=32, num_classes=0)
    torch.save({"state_dict": under(prefix, state), "epoch": 3}, "start.pth")
    assert_close(fetched(backbone="test_vit"), dict(theirs.state_dict()), atol=0, rtol=0)


def test_names_that_timm_converts_are_taken_and_a_lack_is_not_passed_over():
    state = timm.create_model("test_vit", num_classes=0).state_dict()
    # DINOv2's own files have this token, which timm's filter drops.
    torch.save(state | {"mask_token": torch.ones(1, 64)}, "start.pth")
    assert_close(fetched(backbone="test_vit")["norm.weight"], state["norm.weight"])
    del state["blocks.2.norm1.weight"]
    torch.save(state, "start.pth")
    with pytest.raises(InputError, match="blocks.2.norm1.weight is absent"):
        fetched(backbone="test_vit")


def test_a_file_in_the_hubs_own_cache_loads(tiny):
    Path("blobs").mkdir()
    safetensors.torch.save_file(STATE, "blobs/9f3a")
    Path("model.safetensors").symlink_to("blobs/9f3a")
    backbone = open_run("fedavg", tiny, {"weights": "model.safetensors"}).task.replica.network.backbone
    assert_close(backbone.state_dict(), STATE)


def test_a_backbone_with_several_feature_maps_is_refused_at_planning(tiny):
    with pytest.raises(InputError, match="coat_tiny ends in several feature maps"):
        plan_of(["fedavg"], tiny, {"backbone": "coat_tiny", "image_size": 32})


def clip_of(run):
    return run.task.replica.network.backbone.visual.state_dict()


def test_a_trainers_file_for_a_clip_is_loaded_at_another_size_as_open_clip_loads_it(
    tiny, clip, bench, logged
):
    folder = clip["backbone"].replace("clip:", "local-dir:")
    tuned = {name: tensor + 0.01 for name, tensor in open_clip.create_model(folder).state_dict().items()}
    torch.save(
        {"epoch": 9, "name": "mine", "state_dict": under("module.", tuned), "optimizer": {}}, "epoch_9.pt"
    )
    theirs = open_clip.create_model(folder, force_image_size=24)
    open_clip.load_checkpoint(theirs, "epoch_9.pt")
    settings = clip | {"weights": "epoch_9.pt", "image_size": 24}
    run = open_run("am", tiny, settings)
    assert_close(clip_of(run), theirs.visual.state_dict(), atol=0, rtol=0)
    assert any("is for 16 pixels" in line for line in logged)
    assert run.spec.id != open_run("am", tiny, clip | {"image_size": 24}).spec.id

    train("fedavg", tiny, settings)
    bench("export", "--results=results", "--out=model.safetensors")
    assert load_model("model.safetensors")(torch.rand(1, 3, 24, 24)).shape == (1, 3)
    del tuned["ln_final.bias"]
    torch.save(tuned, "epoch_9.pt")
    with pytest.raises(InputError, match="can't load .*epoch_9.pt.*ln_final.bias"):
        open_run("am", tiny, settings)
