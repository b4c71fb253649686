"""The role of each domain in one training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from feddg_bench.config.settings import Settings
from feddg_bench.store.identity import DataSpec, RunSpec


@dataclass(frozen=True)
class Split:
    """Domains by role. Each name maps to its index in the data set."""

    sources: dict[str, int]
    """Dealt to the clients."""
    targets: dict[str, int]
    """Scored, and never trained or selected on."""
    validation: dict[str, int] = field(default_factory=dict)
    """Scored after each round, for one selection rule and nothing else."""


def split_of(spec: RunSpec) -> Split:
    return _indexed(spec.data, spec.sources, spec.targets, spec.validation_domains)


def federations(data: DataSpec, settings: Settings, targets: Sequence[str]) -> Iterator[Split]:
    """The split of each federation that these targets need: one for all of them if the sources are fixed."""
    validation = [*settings.val_domains, *data.fixed_validation]
    has_fixed_sources = settings.sources or settings.fixed_split
    target_groups = [targets] if has_fixed_sources else [[target] for target in targets]
    for scored in target_groups:
        held_out = {*scored, *validation}
        sources = settings.sources or [domain for domain in data.domains if domain not in held_out]
        yield _indexed(data, sources, scored, validation)


def _indexed(data: DataSpec, *roles: Sequence[str]) -> Split:
    places = {name: index for index, name in enumerate(data.domains)}
    return Split(*({name: places[name] for name in names} for names in roles))
