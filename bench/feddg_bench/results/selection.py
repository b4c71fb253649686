"""The rules that choose which round of a run counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from feddg_bench.errors import unknown
from feddg_bench.store.identity import RunSpec
from feddg_bench.store.index import Summary
from feddg_bench.store.records import KeptModel, Record, Round


@dataclass(frozen=True)
class Rule:
    """One way to choose a round from a run's history."""

    name: str
    description: str
    """`{}` stands for the metric that the run selects by."""
    merit: Callable[[Round], float]
    kept: Callable[[Summary | Record], KeptModel | None] | None = None
    """Gives the model that the run itself chose by this rule, so that its history need not be read."""
    reads_target: bool = False
    """Then it needs `track_target`, and gives no fair score."""
    reads_val_domain: bool = False
    """Then it needs validation domains."""
    earlier_wins: bool = False
    """Whether a tie goes to the earlier round."""

    @property
    def suffix(self) -> str:
        """What the names of files end in, so that one rule's tables never replace another's."""
        return "" if self is SOURCE_VAL else f"-{self.name}"

    def choose(self, history: Sequence[Round]) -> int:
        """The round of the greatest merit."""
        direction = -1 if self.earlier_wins else 1
        return max(range(len(history)), key=lambda r: (self.merit(history[r]), direction * r))

    def model_of(self, run: Summary | Record) -> KeptModel | None:
        """The model that a run kept under this rule. One that its method supplied stands under every rule."""
        if self.kept:
            return self.kept(run)
        return run.selected if run.exported else None

    def lack_of(self, spec: RunSpec) -> str:
        """Say what a run would need in order to have a score under this rule, if anything."""
        if self.reads_val_domain and not spec.validation_domains:
            return "a validation domain (--val-domains or --split fixed)"
        if self.reads_target and not spec.settings.track_target:
            return "the target's score in every round (--set track_target=true)"
        return ""

    def validation(self, model: KeptModel | Round) -> float:
        """The validation score that this rule goes by. For one that goes by none, it is the sources'."""
        return (model.val_domain or 0) if self.reads_val_domain else model.source_val


SOURCE_VAL = Rule(
    "source-val",
    "the round with the best source-validation {}",
    lambda played: played.source_val,
    lambda run: run.selected,
)
VAL_DOMAIN = Rule(
    "val-domain",
    "the round with the best {} on the validation domains, whose labels no client holds",
    lambda played: played.val_domain or 0,
    lambda run: run.by_val_domain,
    reads_val_domain=True,
    earlier_wins=True,  # As in WILDS.
)
LAST = Rule("last", "the last round", lambda played: 0, lambda run: run.last)
ORACLE = Rule(
    "oracle",
    "ORACLE, the round with the best target accuracy, which is an upper bound and not a fair score",
    lambda played: played.target_accuracy or 0,
    reads_target=True,
)
RULES = {rule.name: rule for rule in (SOURCE_VAL, VAL_DOMAIN, LAST, ORACLE)}


def rule_named(name: str) -> Rule:
    if name.strip().lower() not in RULES:
        raise unknown("selection rule", name, RULES)
    return RULES[name.strip().lower()]
