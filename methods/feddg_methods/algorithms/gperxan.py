"""gPerXAN: each BatchNorm layer is blended with an instance norm, and the global head guides the features.

The BatchNorm side stays on its client, as in FedBN. The loss is CE + λ × the CE of the round's global head.
Departure: the authors' converted network is not published. Here every BatchNorm layer that trains is
converted, with its scale and shift copied. The instance norm starts small, to spare the pretrained features.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.func import functional_call

from feddg_bench import Batch, Client, Method, Network, Search, Setup
from feddg_methods.common.trainable import trained_batch_norms


class XAN(nn.Module):
    """Blends a BatchNorm layer with an instance norm, by the softmax of two learnt scores."""

    def __init__(self, batch_norm: nn.BatchNorm2d, in_share: float) -> None:
        super().__init__()
        self.personal = batch_norm
        self.personal_score = nn.Parameter(torch.tensor([math.log(1 - in_share)]))
        self.weight = nn.Parameter(batch_norm.weight.detach().clone())
        self.bias = nn.Parameter(batch_norm.bias.detach().clone())
        self.score = nn.Parameter(torch.tensor([math.log(in_share)]))

    def forward(self, maps: Tensor) -> Tensor:
        by_batch = self.personal(maps)
        by_instance = F.instance_norm(maps, weight=self.weight, bias=self.bias).to(by_batch.dtype)
        return by_batch.lerp(by_instance, (self.score - self.personal_score).sigmoid().to(by_batch.dtype))


@dataclass(frozen=True)
class GPerXAN(Method):
    """Filters style by instance norms, keeps BatchNorm personal, and aligns features with the global head."""

    title = "gPerXAN"
    citation = "Le et al., CVPR 2024"
    local = ("*.personal", "*.personal_score")

    guide: NonNegativeFloat = 0.5
    in_share: Annotated[float, Field(gt=0, lt=1)] = 0.1

    search_space = {"guide": Search.linear(0, 1), "in_share": Search.log(0.02, 0.5)}

    def caveat(self) -> str:
        return (
            "gPerXAN's converted network is not published. Here every BatchNorm layer that trains is"
            " converted, and the scored model has the weighted mean of the clients' BatchNorm layers."
        )

    def build(self, model: Network, setup: Setup) -> Network:
        layers = trained_batch_norms(model)
        if not layers or any(type(layer) is not nn.BatchNorm2d or not layer.affine for layer in layers):
            raise ValueError("it converts the BatchNorm layers that train, and needs plain BatchNorm2d ones")
        for parent in list(model.backbone.modules()):
            for name, layer in parent.named_children():
                if layer in layers:
                    setattr(parent, name, XAN(layer, self.in_share))
        return model

    def penalty_on_features(self, model: Network, features: Tensor, batch: Batch, client: Client) -> Tensor:
        head = {name[len("head.") :]: own for name, own in client.start.items() if name.startswith("head.")}
        return self.guide * F.cross_entropy(functional_call(model.head, head, (features,)), batch.labels)
