"""The files in `golden/`: inputs, and what the authors' own code made of them.

Each names its repository and commit, and says how it is laid out.
"""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from turns import method_class, wrap

import feddg_bench
from feddg_bench import Batch, Network
from feddg_bench.models import backbones

GOLDEN = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).with_name("golden").glob("*.json")
}
TINY_NETWORK = {"backbone": "small-cnn", "pretrained": False, "image_size": 8, "precision": "fp32"}


def assert_matches(case, actual, expected, rtol=0):
    """Compare a tensor, or those that `expected` names, at the file's own tolerance."""
    if isinstance(expected, dict):
        actual, expected = (
            {name: flat(actual[name]) for name in expected},
            {n: flat(v) for n, v in expected.items()},
        )
    else:
        actual, expected = flat(actual), flat(expected)
    assert_close(actual, expected, atol=case["float32_tolerance"], rtol=rtol)


def each_case(name):
    return pytest.mark.parametrize("case", GOLDEN[name]["cases"])


def check(name, actual, expected):
    assert_matches(GOLDEN[name], actual, expected, rtol=GOLDEN[name]["float32_tolerance"])


class Small(nn.Sequential):
    """The files' network: a linear layer from 3 to 4 numbers, perhaps BatchNorm, ReLU and a head."""

    trainable = Network.trainable

    def __init__(self, classes, normalised=False):
        norm = nn.BatchNorm1d(4) if normalised else nn.Identity()
        layers = {"linear": nn.Linear(3, 4), "bn": norm, "relu": nn.ReLU(), "head": nn.Linear(4, classes)}
        super().__init__(OrderedDict(layers))

    def features(self, inputs):
        return self.relu(self.bn(self.linear(inputs)))


def batches(case):
    rows = zip(case["inputs"], case["labels"], strict=True)
    return [Batch(torch.tensor(x), torch.tensor(y), torch.arange(len(y))) for x, y in rows]


def flat(values):
    return torch.as_tensor(values, dtype=torch.float64).detach().flatten()


def images_of(pixels):
    """Rows of 3 × 4 × 4 bytes, as 8-pixel images in [0, 1]."""
    return torch.tensor(pixels).view(-1, 3, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3) / 255


def load_into(model, tensors):
    state = model.state_dict()
    for name, values in tensors.items():
        state[name].copy_(torch.tensor(values).view(state[name].shape))


def use_golden_network(patch, recipe, inputs):
    """Make runs of this recipe start from the file's network and weights."""

    class Norm(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(mode and inputs["batchnorm"] != "always_eval")

    class TwoLayers(backbones.SmallCNN):
        def __init__(self):
            super().__init__()
            tracked = inputs["batchnorm"] != "no_running_statistics"
            self.layer1, self.layer2 = (
                nn.Sequential(conv, Norm(conv.out_channels, track_running_stats=tracked), nn.ReLU())
                for conv in (nn.Conv2d(3, 4, 3, 2, padding=1, bias=False), nn.Conv2d(4, 6, 1, bias=False))
            )
            self.layer3 = nn.Identity()

    def build(original, model, setup):
        model = original(model, setup)
        load_into(model, inputs["initial"])
        if "prediction_draws" in inputs:
            model.head.draws.copy_(torch.tensor(inputs["prediction_draws"]).view_as(model.head.draws))
        return model

    patch.setattr(backbones, "SmallCNN", TwoLayers)
    wrap(patch, method_class(recipe), "build", build)


def write_manifest(clients):
    """Write the clients' images as domains of PNG files, with a target that plays no part."""
    noise = torch.randint(256, (6, 48), generator=torch.Generator().manual_seed(0)).tolist()
    domains = {f"client{index}": client for index, client in enumerate(clients)}
    domains["unseen"] = {"train": {"pixels": noise[:3], "labels": [0, 1, 2]}}
    domains["unseen"]["val"] = {"pixels": noise[3:], "labels": [0, 1, 2]}
    lines = ["path,domain,label,split"]
    for domain, splits in domains.items():
        for split, rows in splits.items():
            for number, (image, label) in enumerate(
                zip(images_of(rows["pixels"]), rows["labels"], strict=True)
            ):
                name = f"{domain}-{split}-{number}.png"
                Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(name)
                lines.append(f"{name},{domain},{label},{split}")
    Path("golden.csv").write_text("\n".join(lines))
    return "golden.csv"


def run_on(clients, recipe, settings=()):
    chosen = TINY_NETWORK | {"augmentation": "none"} | dict(settings)
    options = {"preset": "paper", "targets": "unseen", "seeds": 0, "jobs": 1, "device": "cpu"}
    frame = feddg_bench.run(
        recipe, dataset=write_manifest(clients), settings=chosen, results="results", **options
    )
    return frame.set_index("recipe")
