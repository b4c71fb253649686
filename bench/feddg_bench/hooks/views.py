"""What the engine hands to hooks. Nothing here leads to the target domain."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from feddg_bench.hooks.tensors import Tensors

if TYPE_CHECKING:
    from feddg_bench.config.settings import Settings


TRAIN_LOSS = "train_loss"
"""The name under which a step's loss is logged."""


class Batch(NamedTuple):
    """Some of a client's images."""

    images: Tensor
    """RGB in [0, 1], B × 3 × H × W, on the training device."""
    labels: Tensor
    ids: Tensor
    """Each image's position in the client's data, on the CPU."""


class Score(NamedTuple):
    """A model's mean loss and accuracy on one client's images."""

    loss: float
    accuracy: float
    """In percent."""


class LocalData(Protocol):
    """A client's training images in one round."""

    def __len__(self) -> int: ...

    def domains(self, ids: Tensor) -> Tensor:
        """Give the domain of each of these images, on the CPU. A client numbers its own domains from 0."""

    def batches(
        self, *, copies: int = 1, size: int | None = None, steps: int | None = None, by_domain: bool = False
    ) -> Iterator[Batch]:
        """Give the round's shuffled batches, not yet augmented. `size` and `steps` override the settings.

        With `copies`, an epoch holds each image that often, and copy k of image i has id k·n + i.
        With `by_domain`, a batch holds the domains one after another, with equally many images, at least 2.
        """

    def transform(self, batch: Batch) -> Batch:
        """Apply the run's random augmentation."""

    def scan(self, ids: Tensor | None = None) -> Iterator[Batch]:
        """Make one pass, in order and without augmentation, over all images or over `ids`."""


class TextEncoder(Protocol):
    """CLIP's frozen text tower. It is no part of a model's state, so a module may hold it."""

    logit_scale: float
    """What CLIP multiplies cosines by."""

    def features(self, texts: Sequence[str]) -> Tensor:
        """Give each text's feature, of length 1, on the CPU. They are computed once, and stored."""

    def embed(self, text: str) -> Tensor:
        """Give a text's token embeddings, without the start and end tokens, on the CPU."""

    def encode(self, sequences: Sequence[Tensor]) -> Tensor:
        """Give the feature, of length 1, of each sequence of such embeddings. Gradients pass through."""


@dataclass(frozen=True)
class Setup:
    """What is known before training."""

    settings: "Settings"
    clients: int
    classes: Sequence[str] = ()
    """Each label's name in words."""
    text: TextEncoder | None = None
    """Set with `head=text`."""


@dataclass(frozen=True)
class Client:
    """One client's view of one round."""

    index: int
    round: int
    settings: "Settings"
    data: LocalData
    optimizer: Optimizer
    start: Tensors
    """The global model that the round began with. Read it only."""
    broadcast: Tensors
    """What the method's `broadcast` returned. Read it only."""
    memory: Tensors
    """Private, and kept from hook to hook and from round to round."""
    shared: Sequence[Tensors]
    """What `merge_shares` returned: by default each client's share, by client index. Read it only."""
    auxiliary: Any
    """The trained network of the method's `auxiliary`, or None."""
    message: Tensors = field(default_factory=dict)
    """What the method's `client_messages` returned for this client."""
    further_optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    """What the method's hook of that name made. The engine keeps their state as it does the run's own."""
    log: Callable[[str, Tensor | float], None] = lambda name, value: None
    """Notes one number, without waiting for the device. The history gets each name's mean over the round."""


@dataclass(frozen=True)
class Update:
    """What one client sends after training."""

    client: int
    model: Tensors
    extras: Tensors


@dataclass(frozen=True)
class Server:
    """The server's view of one round."""

    round: int
    settings: "Settings"
    start: Tensors
    """The global model that the round began with. Read it only."""
    trainable: Sequence[str]
    """The names in `start` that are trained. The others are buffers or frozen."""
    memory: Tensors
    """Kept from round to round."""
    population_weights: Sequence[float]
    """The weighting's weights over all clients, absent ones included. They sum to 1."""
    last_extras: Callable[[int], Tensors]
    """Reads from disk the extras that a client last sent. Empty before its first turn."""


@dataclass(frozen=True)
class Federation:
    """A weighting's view of one round. Answers from clients are counted as traffic."""

    round: int
    rounds: int
    domains: int
    """The number of source domains."""
    sizes: Tensor
    """Every client's number of training images, in float64."""
    cohort: Sequence[int]
    """The indices of this round's participants."""
    memory: Tensors
    """Kept from round to round, on the CPU."""
    gaps: Callable[[Literal["loss", "error"]], Mapping[int, float]]
    """In `observe`: the merged model's validation loss or error rate minus that of the client's own
    model, for each participant that has validation images."""
    training_loss: Callable[[int, int | None], float]
    """The current global model's loss on a client's training images, or on a fixed sample of that many."""
    log: Callable[[str], None]
    """Adds a note to this round's record."""
    dropped: int = 0
    """The number of clients that were drawn for this round, and have missed it."""
