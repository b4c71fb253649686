"""FedADG: adversarially align each client's features, class by class, with a shared generator's.

It follows the authors' script for PACS. Departures: the plain phase is a share of a round's steps, where
they have 3 epochs of 10. The noise has 512 entries. The discriminator's random projection is frozen, and
it sees the features of the model's own pass, not of a second one in eval mode. `gan_lr` is constant, at
about the most that their warm-up reaches. The generator loses its last ReLU where features can be negative.
Their head has two linear layers. They make a new optimiser each round for all but the discriminator, and
average uniformly (`+uniform`).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from feddg_bench import Client, Method, Network, Search, Setup, Tensors
from feddg_methods.common.trainable import require_trained_features

_NOISE_SIZE = 512
_LABEL_SCALE = 0.7
_PLAYING = "playing"


class Generator(nn.Module):
    """Draws a reference feature for each class code."""

    def __init__(self, classes: int, width: int, features: int, signed: bool) -> None:
        super().__init__()
        first, last = nn.Linear(_NOISE_SIZE + classes, width), nn.Linear(width, features)
        for layer in (first, last):
            nn.init.xavier_uniform_(layer.weight, gain=0.5)
        self.layers = nn.Sequential(first, nn.LeakyReLU(), last, nn.Identity() if signed else nn.ReLU())

    def forward(self, codes: Tensor) -> Tensor:
        return self.layers(torch.cat([torch.rand(len(codes), _NOISE_SIZE, device=codes.device), codes], 1))


class Discriminator(nn.Module):
    """Gives the probability that a feature of a class came from the generator."""

    projection: Tensor

    def __init__(self, classes: int, width: int, features: int) -> None:
        super().__init__()
        projection = torch.empty(width, features)
        first, last = nn.Linear(width + classes, width), nn.Linear(width, 1)
        for weight in (projection, first.weight, last.weight):
            nn.init.kaiming_uniform_(weight)
        self.register_buffer("projection", projection, persistent=False)
        self.layers = nn.Sequential(first, nn.LeakyReLU(), last, nn.Sigmoid())

    def forward(self, features: Tensor, codes: Tensor) -> Tensor:
        return self.layers(torch.cat([F.linear(features, self.projection), codes], 1))


def smoothed_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Give the true class 1 − ε, and share ε among the others. PyTorch's own ε goes to all classes."""
    classes = logits.shape[1]
    return F.cross_entropy(logits, labels, label_smoothing=smoothing * classes / max(1, classes - 1))


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    """Take one step on the optimiser's own weights. No other weight gets a gradient."""
    optimizer.zero_grad()
    loss.backward(inputs=[weight for group in optimizer.param_groups for weight in group["params"]])
    optimizer.step()


@torch.no_grad()
def _has_signed_features(model: Network, setup: Setup) -> bool:
    size = setup.settings.image_size
    return setup.settings.train == "adapter" or bool(
        model.eval().features(torch.rand(2, 3, size, size)).min() < 0
    )


@dataclass(frozen=True)
class FedADG(Method):
    """Aligns features with a reference distribution that the clients learn together."""

    citation = "Zhang et al., arXiv:2111.10487"
    shares = "a generator that models its features class by class, every round"
    version = 2
    local = ("discriminator",)
    conformance_settings = {"generator_width": 16, "discriminator_width": 16}

    adversarial: Annotated[float, Field(ge=0, le=1)] = 0.15
    plain_share: Annotated[float, Field(ge=0, le=1)] = 0.3
    smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    gan_lr: PositiveFloat = 7e-4
    generator_width: PositiveInt = 4096
    discriminator_width: PositiveInt = 1024

    search_space = {
        "adversarial": Search.log(0.02, 0.85),
        "gan_lr": Search.log(1e-4, 7e-3),
        "smoothing": Search.choice(0.01, 0.1, 0.2),
    }

    def build(self, model: Network, setup: Setup) -> Network:
        require_trained_features(model)
        classes, features = model.head.out_features, model.head.in_features
        model.generator = Generator(
            classes, self.generator_width, features, _has_signed_features(model, setup)
        )
        model.discriminator = Discriminator(classes, self.discriminator_width, features)
        return model

    def further_optimizers(self, model: Network, settings: Any) -> Mapping[str, Optimizer]:
        return {
            name: SGD(model.get_submodule(name).parameters(), self.gan_lr, 0.9, weight_decay=1e-5, fused=True)
            for name in ("generator", "discriminator")
        }

    def client_train(self, model: Network, client: Client) -> Tensors:
        """Only classify in the round's first steps, and play the game in the rest."""
        settings, steps_per_epoch = client.settings, max(1, len(client.data) // client.settings.batch_size)
        steps = settings.local_steps or (settings.local_epochs or 1) * steps_per_epoch
        for step, batch in enumerate(self.batches(client)):
            if step == round(self.plain_share * steps):
                client.memory[_PLAYING] = torch.empty(0)
            loss = self.loss(model, self.augment(model, batch, client), client)
            client.log("train_loss", loss)
            descend(client.optimizer, loss)
        client.memory.pop(_PLAYING, None)
        return self.finish(model, client)

    def loss_of_features(self, model: Any, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        """In the game, step the discriminator and the generator, and have the features fool the first."""
        if _PLAYING not in client.memory:
            return smoothed_cross_entropy(model.head(features), labels, self.smoothing)
        codes = _LABEL_SCALE * F.one_hot(labels, model.head.out_features)
        reference = model.generator(codes)

        def error(points: Tensor, wanted: int) -> Tensor:
            return (model.discriminator(points, codes) - wanted).square().mean()

        telling_apart = error(reference.detach(), 1) + error(features.detach(), 0)
        descend(client.further_optimizers["discriminator"], telling_apart)
        descend(client.further_optimizers["generator"], error(reference, 0))
        classification = smoothed_cross_entropy(model.head(features), labels, self.smoothing)
        return (1 - self.adversarial) * classification + self.adversarial * error(features, 1)
