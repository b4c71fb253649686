"""The hook contract. A part is a frozen dataclass whose fields are its settings.

A part keeps nothing on `self`: state goes in the `memory` that it is handed, so that the engine can
checkpoint it. It draws random numbers from the global generators, which the engine seeds per call.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from feddg_bench.hooks.network import Network
from feddg_bench.hooks.search import Search
from feddg_bench.hooks.tensors import Tensors, average
from feddg_bench.hooks.views import TRAIN_LOSS, Batch, Client, Federation, Score, Server, Setup, Update

if TYPE_CHECKING:
    from feddg_bench.config.settings import Settings

FEATURE_HOOKS = ("loss_of_features", "penalty_on_features")


@dataclass(frozen=True)
class Part:
    """What a recipe is made of: a method, a weighting or a stage. A backbone is one too."""

    name: ClassVar[str]
    """The name in recipes. By default, the class's name in lower case."""
    title: ClassVar[str]
    """The name in LaTeX tables and plots. By default, the class's name."""
    citation: ClassVar[str] = ""
    """Its source, which `bench list` shows."""
    shares: ClassVar[str] = ""
    """What leaves a client beyond model weights."""
    version: ClassVar[int] = 1
    """Raise it when results change for a reason outside the part's own source files."""
    recipe_aliases: ClassVar[tuple[str, ...]] = ()
    """Other spellings in recipes. One may have several pieces, as in `a+b`."""
    conformance_settings: ClassVar[Mapping[str, Any]] = {}
    """Values of its own fields that suit the three tiny rounds of the conformance check."""
    search_space: ClassVar[Mapping[str, Search]] = {}
    """The fields that `bench tune` searches, each with its range. A method may name the optimiser's too."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())
        cls.title = vars(cls).get("title", cls.__name__)

    def caveat(self) -> str:
        """State an approximation that readers must know of. Reports print it with the numbers."""
        return ""

    def table_note(self) -> str:
        """Give a remark for under the tables, such as which variant ran. Unlike a caveat, it marks no row."""
        return ""


@dataclass(frozen=True)
class Auxiliary:
    """A second network that the clients train by FedAvg before round 0, then use as it is.

    It is stored once per data set, target and seed, whatever the weighting.
    """

    rounds: int
    """How many rounds it is trained for."""

    def build(self, model: Network, setup: Setup) -> nn.Module:
        """Make the network from the untrained classifier. Only its trainable parameters are sent."""
        raise NotImplementedError

    def optimizer(self, network: Any) -> Optimizer:
        """Make the optimiser that a client trains it with. The default is Adam."""
        return torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad])

    def client_train(self, network: Any, client: Client) -> None:
        """Train it in place for one client's round."""
        raise NotImplementedError

    def assess(self, network: Any, batches: Iterable[Batch], shared: Sequence[Tensors]) -> dict[str, float]:
        """Measure the trained network on source validation images, for the record."""
        return {}


@dataclass(frozen=True)
class Method(Part):
    """How clients train and how the server merges. Every default is FedAvg."""

    local: ClassVar[tuple[str | type[nn.Module], ...]] = ()
    """What each client trains for itself: names of modules or tensors, patterns such as `backbone.*.bn?`, or
    types of module. If predictions depend on them, the global model is scored with their weighted mean."""
    needs_pixels: ClassVar[bool] = False
    """Never run on cached features. Planning finds that out itself, unless it shows only late in a run."""
    centralized: ClassVar[Literal["all sources", "each source"] | None] = None
    """Makes it a reference row, which is not federated, is never bold and takes no weighting. One client then
    holds the images of all source domains, or those of each in a training of its own."""
    trains: ClassVar[bool] = True
    """If false, it is a reference row that is scored as it is built. It sends nothing, and has one round."""
    needs_text: ClassVar[bool] = False
    """It is refused without `head=text`, and the conformance check gives it a tiny random CLIP."""
    needs_mixed_clients: ClassVar[bool] = False
    """It is refused unless some client holds two domains, and the conformance check mixes the domains."""
    default_settings: ClassVar[Mapping[str, Any]] = {}
    """Its own values for the settings that a recipe may carry, such as `lr`. The user's override them."""
    stack_order: ClassVar[int] = 0
    """In a stack, a method with a lower one changes the network and the batch earlier, and is wrapped by the
    others. Names break ties."""

    # Before round 0

    def build(self, model: Network, setup: Setup) -> Network:
        """Change the network. Raise ValueError to refuse a setup, before any training."""
        return model

    def auxiliary(self) -> Auxiliary | None:
        """Describe a second network for the clients to train first."""
        return None

    def share(self, model: Network, client: Client) -> Tensors:
        """Return what this client sends once, before round 0."""
        return {}

    def merge_shares(self, server: Server, shares: Sequence[Tensors]) -> Sequence[Tensors]:
        """Turn the clients' shares, on the server, into what every client reads in `client.shared`."""
        return shares

    # At the start of a round

    def survey(self, model: Network, client: Client) -> Tensors:
        """Return what a participant tells the server before it trains."""
        return {}

    def broadcast(self, server: Server, surveys: Sequence[Tensors]) -> Tensors:
        """Return what the server sends to all participants with the model."""
        return {}

    def client_messages(self, server: Server, surveys: Mapping[int, Tensors]) -> Mapping[int, Tensors]:
        """Return a message for each participant that gets one. Both mappings go by the client's index."""
        return {}

    # On a client

    def custom_parameter_groups(self, model: Network, settings: "Settings") -> Sequence[dict[str, Any]]:
        """Return groups, in PyTorch's form, for the run's optimiser. A group's `lr` follows the schedule."""
        return []

    def further_optimizers(self, model: Network, settings: "Settings") -> Mapping[str, Optimizer]:
        """Make optimisers that the method steps itself. The run's own leaves their parameters alone."""
        return {}

    def client_train(self, model: Network, client: Client) -> Tensors:
        """Train the model in place, and return the extras to send with it."""
        for batch in self.batches(client):
            client.optimizer.zero_grad()
            self.gradients(model, self.augment(model, batch, client), client)
            client.optimizer.step()
        return self.finish(model, client)

    def batches(self, client: Client) -> Iterable[Batch]:
        """Give the round's batches, not yet augmented."""
        return client.data.batches()

    def augment(self, model: Network, batch: Batch, client: Client) -> Batch:
        """Return the batch that a step trains on. The default applies the run's augmentation."""
        return client.data.transform(batch)

    def gradients(self, model: Network, batch: Batch, client: Client) -> None:
        """Leave the step's gradient in each parameter's `grad`."""
        loss = self.loss(model, batch, client)
        client.log(TRAIN_LOSS, loss)
        loss.backward()

    def loss(self, model: Network, batch: Batch, client: Client) -> Tensor:
        """Return the step's loss. The default adds up the next two hooks, from one pass."""
        if not any(overrides(self, hook) for hook in FEATURE_HOOKS):
            return F.cross_entropy(model(batch.images), batch.labels)  # A network may have its own forward.
        features = model.features(batch.images)
        loss = self.loss_of_features(model, features, batch.labels, client)
        penalty = self.penalty_on_features(model, features, batch, client)
        return loss if penalty is None else loss + penalty

    def loss_of_features(self, model: Network, features: Tensor, labels: Tensor, client: Client) -> Tensor:
        """Return the loss of classifying the head's input. The default is cross-entropy."""
        return F.cross_entropy(model.head(features), labels)

    def penalty_on_features(
        self, model: Network, features: Tensor, batch: Batch, client: Client
    ) -> Tensor | None:
        """Return a term to add to the loss, given the batch's features. In a stack, all such terms add up."""
        return None

    def finish(self, model: Network, client: Client) -> Tensors:
        """Return the extras to send with the model, after the last step."""
        return {}

    def client_eval(self, model: Network, batches: Iterable[Batch]) -> Score:
        """Score a model, in eval mode, on one client's images."""
        with torch.no_grad():
            predictions = [(model(batch.images), batch.labels) for batch in batches]
        logits, labels = (torch.cat(column).cpu() for column in zip(*predictions, strict=True))
        correct = int((logits.argmax(1) == labels).sum())
        return Score(F.cross_entropy(logits.double(), labels).item(), 100 * correct / len(labels))

    # On the server

    def aggregate(self, server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
        """Merge the updates into the next global model. The weights sum to 1."""
        return average([update.model for update in updates], weights)

    def export(self, server: Server) -> Tensors | None:
        """Return a final model to score in place of the rounds' own, under every selection rule."""
        return None


def overrides(method: Method | type[Method], hook: str) -> bool:
    return getattr(method if isinstance(method, type) else type(method), hook) is not getattr(Method, hook)


@dataclass(frozen=True)
class Weighting(Part):
    """How much each client counts in `aggregate`."""

    compared_with: ClassVar[tuple[str, ...]] = ()
    """The weightings that are its controls. Reports give its paired gain over each, and plot its weights."""

    def weights(self, federation: Federation) -> Tensor:
        """Give every client a non-negative weight. The engine scales the cohort's to sum to 1."""
        raise NotImplementedError

    def observe(self, federation: Federation) -> None:
        """Look at the merged model, ahead of the next round."""


@dataclass(frozen=True)
class Stage(Part):
    """Test-time adaptation of a copy of the selected model, on unlabelled target images."""

    needs_pixels: ClassVar[bool] = True
    """If false, it may be given cached features, which only `model.features` and the model itself take."""

    batch_size: Annotated[int, Field(ge=2)] = 64

    def check(self, model: Network) -> None:
        """Raise ValueError to refuse a model, before any training."""

    def predict(self, model: Network, batches: Iterable[Tensor]) -> Iterable[Tensor]:
        """Give each batch's logits, in order. The batches are shuffled, and can be read many times."""
        raise NotImplementedError


@dataclass(frozen=True)
class Backbone(Part):
    """A network of your own under every method: `--set backbone=NAME`, with its fields as `NAME.FIELD`."""

    mean: ClassVar[tuple[float, float, float]] = (0.485, 0.456, 0.406)
    std: ClassVar[tuple[float, float, float]] = (0.229, 0.224, 0.225)
    """Images are normalised by `mean` and this. The defaults are ImageNet's."""
    stages: ClassVar[tuple[str, ...]] = ()
    """The layers that methods tap. By default, the outermost ones with weights that give maps or tokens."""

    def build(self) -> nn.Module:
        """Make the network. It takes normalised images, and gives a vector, tokens or a map for each.

        Tokens (B × N × C) and maps (B × C × H × W) are pooled by their mean.
        """
        raise NotImplementedError
