"""The network that is built is the one that its weights were trained in."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from feddg_bench import InputError
from feddg_bench.config.settings import Settings
from feddg_bench.models.backbones import SmallCNN, build_backbone, full_name

OPENAI, QUICK = "vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai"


@pytest.mark.parametrize("source", [{"pretrained": True}, {"weights": Path("w.safetensors")}])
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        (OPENAI, QUICK),
        (f"hf-hub:timm/{OPENAI}", QUICK),
        ("vit_large_patch14_clip_224.dfn2b", "vit_large_patch14_clip_quickgelu_224.dfn2b"),
        ("vit_huge_patch14_clip_378", "vit_huge_patch14_clip_quickgelu_378.dfn5b"),
    ],
)
def test_quickgelu_weights_are_refused_under_a_name_that_builds_gelu(name, variant, source):
    Path("w.safetensors").touch()
    with pytest.raises(InputError, match=f"trained with QuickGELU.* backbone={variant}. "):
        full_name(Settings(backbone=name, **source))
    assert full_name(Settings(backbone=variant, **source)) == variant


def test_quickgelu_weights_that_timm_does_not_note_are_refused_too():
    with pytest.raises(InputError, match="backbone=vit_base_patch16_clip_quickgelu_224 with .* weights=FILE"):
        full_name(Settings(backbone="vit_base_patch16_clip_224.dfn2b", pretrained=True))


def test_random_weights_and_those_tuned_with_gelu_keep_their_names():
    assert full_name(Settings(backbone=OPENAI, pretrained=False)) == OPENAI
    assert full_name(Settings(backbone=f"{OPENAI}_ft_in1k", pretrained=True)) == f"{OPENAI}_ft_in1k"


def test_the_hint_for_a_folder_of_quickgelu_weights_builds_quickgelu(monkeypatch):
    monkeypatch.setattr("timm.create_model", lambda name: SmallCNN())
    config = {
        "architecture": OPENAI.split(".")[0],
        "pretrained_cfg": timm.get_pretrained_cfg(OPENAI).to_dict(),
    }
    Path("config.json").write_text(json.dumps(config))
    Path("model.safetensors").touch()
    with pytest.raises(InputError, match="same weights: --set backbone=vit_base_patch32_clip_quickgelu_224"):
        full_name(Settings(backbone="local-dir:."))


def test_no_pass_comes_before_the_weights(monkeypatch):
    state, seen = SmallCNN().state_dict(), []
    safetensors.torch.save_file(state, "w.safetensors")
    forward = SmallCNN.forward_features

    def watched(self, images):
        seen.append(self.layer1[0].weight.clone())
        return forward(self, images)

    monkeypatch.setattr(SmallCNN, "forward_features", watched)
    build_backbone(Settings(backbone="small-cnn", image_size=16), Path("w.safetensors"))
    assert len(seen) == 1 and torch.equal(seen[0], state["layer1.0.weight"])


def test_cached_attention_biases_are_those_of_the_loaded_weights():
    trained = timm.create_model("levit_128s", num_classes=0)
    for name, tensor in trained.state_dict().items():
        if name.endswith(("attention_biases", "bn.weight")):
            tensor.uniform_(0.5, 1)
    safetensors.torch.save_file(trained.state_dict(), "w.safetensors")
    backbone, _ = build_backbone(Settings(backbone="levit_128s", image_size=224), Path("w.safetensors"))
    images = torch.rand(1, 3, 224, 224)
    with torch.no_grad():
        assert torch.equal(backbone(images), trained.eval()(images))
