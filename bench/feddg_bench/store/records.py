"""What is stored of a training: its rounds, its cost and its scores."""

from operator import add
from typing import ClassVar

from pydantic import BaseModel, Field

from feddg_bench.store.documents import Frozen
from feddg_bench.store.identity import PartSpec, RunSpec

IN_DOMAIN = ""
"""Stands in place of a target's name for the source domains' own test images."""


class ClassCounts(Frozen):
    """Numbers of images by class, from which every metric follows. Those of clients add up."""

    images: list[int]
    predicted: list[int]
    correct: list[int]

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        return ClassCounts(**{name: list(map(add, own, getattr(other, name))) for name, own in self})


class Scored(Frozen):
    """A model's results on held-out images."""

    accuracy: float
    """On the training's first target."""
    scores: dict[str, dict[str, float]] = {}
    """By target, and then by metric. With a `test_share`, each source is here too, with that share."""
    counts: dict[str, ClassCounts] = {}
    """By target, if they were kept. A summary leaves them out, so that the index stays small."""


def logged_column(name: str) -> str:
    """The history's column for a logged number. The prefix keeps a hook's names apart from ours."""
    return name if name == "train_loss" else f"log.{name}"


class ClientRound(Frozen):
    client: str
    weight: float
    local_loss: float | None = None
    local_accuracy: float | None = None
    global_loss: float | None = None
    global_accuracy: float | None = None
    logged: dict[str, float | None] = Field(default_factory=dict)  # Quicker than copying a default.
    """The mean of each number that was logged in its turn, the training loss among them."""


class Round(Frozen):
    source_val: float
    """In the run's `metric`, as is `val_domain`."""
    target_accuracy: float | None
    bytes_sent: int
    """Up and down, from the start to the end of this round."""
    clients: list[ClientRound]
    notes: list[str]
    val_domain: float | None = None
    other_targets: dict[str, float] = Field(default_factory=dict)
    """The accuracy on each target but the first, if the training serves several and tracks them."""

    def without_targets(self) -> "Round":
        return self.model_copy(update={"target_accuracy": None, "other_targets": {}})

    def without_client_scores(self) -> "Round":
        clients = [ClientRound(client=each.client, weight=each.weight) for each in self.clients]
        return self.model_copy(update={"clients": clients})

    def on_target(self, target: str) -> "Round":
        """The same round, with `target_accuracy` on this one of its training's targets."""
        if target not in self.other_targets:
            return self
        return self.model_copy(update={"target_accuracy": self.other_targets[target]})


class Cost(BaseModel):
    """What a run took. Bytes are by what they carry: model, method, weighting or auxiliary."""

    up: dict[str, int] = {}
    down: dict[str, int] = {}
    steps: int = 0
    auxiliary_steps: int = 0
    seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    frozen_left_out: bool = False
    """False if frozen layers were sent and counted too."""

    def send(self, kind: str, up: int = 0, down: int = 0) -> None:
        self.up[kind] = self.up.get(kind, 0) + up
        self.down[kind] = self.down.get(kind, 0) + down

    def add_auxiliary(self, spent: "Cost") -> None:
        """Add what an auxiliary network's own rounds took."""
        self.send("auxiliary", sum(spent.up.values()), sum(spent.down.values()))
        self.auxiliary_steps += spent.steps + spent.auxiliary_steps
        self.seconds += spent.seconds

    @property
    def bytes_sent(self) -> int:
        return sum(self.up.values()) + sum(self.down.values())


class Environment(Frozen):
    versions: dict[str, str]
    device: str
    threads: int
    precision: str
    compiled: bool = False


class KeptModel(Scored):
    """A round's global model, with its scores."""

    round: int
    source_val: float
    model_sha256: str
    val_domain: float | None = None


class FrozenPart(Frozen):
    """The tensors that a run's stored models leave out, as the settings can make them again."""

    sha256: str
    without: list[str] = []
    """Tensors that the settings freeze, and that are no part of this, because the method took them over."""


class Copies(Frozen):
    """The numbers of held-out images that have an exact copy among those trained on."""

    targets: dict[str, int]
    validation: int
    in_domain_test: int

    @property
    def total(self) -> int:
        return sum(self.targets.values()) + self.validation + self.in_domain_test


class Record(Frozen):
    """A finished training."""

    FORMAT: ClassVar[int] = 3

    spec: RunSpec
    selected: KeptModel
    last: KeptModel
    exported: bool
    """The method supplied its own final model, which stands under every selection rule."""
    rounds: list[Round]
    client_sizes: dict[str, int]
    cost: Cost
    diagnostics: dict[str, float | None]
    initial_sha256: str
    environments: list[Environment]
    """More than one if the run was resumed under other conditions."""
    frozen: FrozenPart | None = None
    """None if its models are stored whole."""
    by_val_domain: KeptModel | None = None
    """The model that the validation domains chose, if the run has any."""
    copies: Copies | None = None
    trained_parameters: int | None = None
    """These two are None if they were not counted."""

    @property
    def chosen_models(self) -> list[KeptModel]:
        """Those that a validation chose."""
        return [self.selected, *filter(None, [self.by_val_domain])]

    def without_client_scores(self) -> "Record":
        return self.model_copy(update={"rounds": [played.without_client_scores() for played in self.rounds]})

    @property
    def logged_names(self) -> list[str]:
        return sorted({name for played in self.rounds for client in played.clients for name in client.logged})


class StageRecord(Scored):
    FORMAT: ClassVar[int] = 2

    stage: PartSpec
    model_sha256: str
    """Of the selected model that was adapted."""
    shuffle_seed: int
    seconds: float
    environment: Environment
