"""What names a training, and what must be equal for two of them to share a table."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer

from feddg_bench.config.recipe import DEFAULT_WEIGHTING
from feddg_bench.config.settings import Settings, as_stored, backbone_fields, table_settings
from feddg_bench.config.shipped import is_built_in_name
from feddg_bench.errors import first_few
from feddg_bench.store.documents import Frozen
from feddg_bench.system.files import json_digest


class DataSpec(Frozen):
    """A data set as it was trained on."""

    name: str
    title: str
    domains: list[str]
    letters: list[str]
    classes: list[str]
    images: int
    skipped: int
    fingerprint: str
    split: str
    split_sha256: str
    fixed_validation: list[str] = []
    fixed_targets: list[str] = []
    """These two are the domains that a fixed split holds out."""
    natural_clients: list[tuple[int, list[int]]] = []
    """If the data names its clients: how many of them have images in just the domains at these places."""
    class_subset: bool = False
    class_words: list[str] = []
    """With a text head: what each class is called in its prompt."""
    has_copies: bool | None = None
    """Whether, for any target, a scored image can have an exact copy among those trained on. None if unknown.
    Without any, `copies` has no effect, and is stored as `score`."""

    @property
    def idle_settings(self) -> list[str]:
        """The settings that can have no effect on this data, so that their stored values say nothing."""
        return ["copies"] if self.has_copies is False else []

    @property
    def identity(self) -> list[object]:
        """What must be equal for two runs to have had the same data."""
        words = [word.lower() for word in self.class_words]
        return [self.fingerprint, self.split_sha256, *([words] if words else [])]


class PartSpec(Frozen):
    """A configured part, with all that reports need of it: they never load its code."""

    name: str
    label: str
    title: str
    version: int
    code: str | None
    settings: dict[str, Any]
    shares: str
    caveat: str
    note: str = ""
    aliases: list[str] = []
    controls: list[str] = []
    """The weightings that a weighting is compared with."""
    centralized: Literal["all sources", "each source"] | None = None
    """Set for a method that is a reference row: what its one client holds."""
    trains: bool = True
    defaults: dict[str, Any] = {}
    """A method's own values for the optimiser's settings."""
    averages_local: bool = False
    """Whether a method's global model is scored with the weighted mean of the clients' local tensors."""
    own_backbone: str = ""
    """Describes the backbone of a method that replaces the settings' one, or trains what they freeze."""
    members: "list[PartSpec]" = []
    """The methods of a stack."""

    @classmethod
    def of_stack(cls, members: "Sequence[PartSpec]") -> "PartSpec":
        """Describe these methods as one, whatever their order. A single one stays as it is."""
        if len(members) == 1:
            return members[0]
        owners = Counter(field for member in members for field in member.settings)
        codes = {member.name: member.code for member in members if member.code}
        return cls(
            name="-".join(sorted(member.name for member in members)),
            label="+".join(member.label for member in members),
            title=" + ".join(member.title for member in members),
            version=1 + sum(member.version - 1 for member in members),
            code=json_digest(codes)[:16] if codes else None,
            settings={
                field if owners[field] == 1 else f"{member.name}.{field}": value
                for member in members
                for field, value in member.settings.items()
            },
            shares="",
            caveat="",
            defaults={key: value for member in members for key, value in member.defaults.items()},
            averages_local=any(member.averages_local for member in members),
            own_backbone=members[0].own_backbone,
            members=list(members),
        )

    @property
    def methods(self) -> "list[PartSpec]":
        """A stack's methods, or else this part alone."""
        return self.members or [self]

    @property
    def is_custom(self) -> bool:
        """Whether it is the user's code under the name or the title of a built-in part."""
        return bool(self.code) and any(map(is_built_in_name, (self.name, self.title)))

    @property
    def is_reference(self) -> bool:
        """Whether it is a method that is not federated. Its row never competes with the others."""
        return bool(self.centralized) or not self.trains

    @cached_property
    def id(self) -> str:
        scoring = ["local mean"] if self.averages_local else []
        return json_digest([*self.configuration, *scoring])[:16]

    @property
    def configuration(self) -> list[object]:
        """What it was asked to be, whatever its build has shown."""
        return [self.name, self.version, self.code, self.settings]


CUSTOM, OWN_BACKBONE = "[custom]", "[own backbone]"


def marks(parts: Sequence[PartSpec]) -> str:
    """What follows the name of a recipe that would otherwise say something else than what ran."""
    found = {CUSTOM: any(p.is_custom for p in parts), OWN_BACKBONE: any(p.own_backbone for p in parts)}
    return "".join(f" {mark}" for mark in found if found[mark])


class RunSpec(Frozen):
    """All that decides a training's result, and how to name it. It holds no path."""

    data: DataSpec
    method: PartSpec
    weighting: PartSpec
    preset: str
    settings: Annotated[Settings, PlainSerializer(as_stored)]
    """Here `weights` is a file's content name, and no path."""
    target: str
    seed: int
    shared_targets: list[str] = []
    """Set if the sources don't depend on the target, so that this one training serves all of these."""
    source: str | None = None
    """The one domain that it trains on, if its method takes each source by itself."""
    backbone_code: str | None = None
    """Set if the backbone is a network that the user has registered."""

    @property
    def targets(self) -> list[str]:
        return self.shared_targets or [self.target]

    @property
    def rounds(self) -> int:
        return self.settings.rounds if self.method.trains else 1

    @property
    def validation_domains(self) -> list[str]:
        return list(self.settings.val_domains) or self.data.fixed_validation

    @property
    def fixed_sources(self) -> list[str]:
        """The sources if they are the same for every target, and otherwise nothing."""
        if self.data.fixed_targets:
            return self._domains_but(*self.data.fixed_targets, *self.data.fixed_validation)
        return list(self.settings.sources)

    @property
    def possible_targets(self) -> list[str]:
        return self._domains_but(*self.fixed_sources, *self.validation_domains)

    def sources_for(self, target: str) -> list[str]:
        """The source domains of a federation that is scored on this target."""
        return self.fixed_sources or self._domains_but(target, *self.validation_domains)

    @property
    def sources(self) -> list[str]:
        """The domains that this training learns from."""
        return [self.source] if self.source else self.sources_for(self.target)

    @property
    def federation_size(self) -> int:
        """The number of clients that the sources are dealt to, unless the method is centralized."""
        sources = set(self.sources_for(self.targets[0]))
        if natural := self.data.natural_clients:
            return sum(n for n, places in natural if any(self.data.domains[at] in sources for at in places))
        return self.settings.clients or len(sources) * self.settings.clients_per_domain

    @property
    def clients(self) -> int:
        return 1 if self.method.centralized else self.federation_size

    def _domains_but(self, *left_out: str) -> list[str]:
        excluded = set(left_out)
        return [domain for domain in self.data.domains if domain not in excluded]

    @property
    def given(self) -> list[object]:
        """What must be equal for two runs to have had the same data, and the same backbone by one name."""
        return [*self.data.identity, *filter(None, [self.backbone_code])]

    @cached_property
    def protocol(self) -> str:
        """Hashes the data, its split and every shared setting. Runs are averaged only within one."""
        return json_digest([*self.given, as_stored(self.settings)])[:16]

    @cached_property
    def comparison(self) -> str:
        """Hashes what must be equal for a fair table: data, split, partition, backbone and budget."""
        return json_digest([*self.given, table_settings(self.settings)])[:16]

    @cached_property
    def id(self) -> str:
        place = self.data.domains.index
        held_out: object = place(self.target)
        if self.shared_targets:
            held_out = [self.source and place(self.source), list(map(place, self.shared_targets))]
        return json_digest([self.protocol, self.method.id, self.weighting.id, held_out, self.seed])[:16]

    def at(self, target: str, seed: int) -> "RunSpec":
        """The same recipe and settings, for another target and seed."""
        return self.replace(target=target, seed=seed)

    def trainings(self, targets: Sequence[str], seed: int) -> "list[RunSpec]":
        """The trainings that this recipe needs in order to be scored on these targets."""
        fixed, asked = self.fixed_sources, set(targets)
        scored = [domain for domain in self.possible_targets if domain in asked or not fixed]
        if self.method.centralized == "each source":
            served = {s: [t for t in scored if t != s] for s in fixed or scored if asked - {s}}
            return [
                self.replace(target=ts[0], seed=seed, shared_targets=ts, source=s) for s, ts in served.items()
            ]
        if fixed:
            return [self.replace(target=scored[0], seed=seed, shared_targets=scored)]
        return [self.at(target, seed) for target in targets]

    def replace(self, **changes: Any) -> "RunSpec":
        """Copy it with changes. `model_copy` would copy the cached ids too."""
        return RunSpec.model_validate({name: getattr(self, name) for name in RunSpec.model_fields} | changes)

    @property
    def place(self) -> str:
        """Names the target, or the several, and a single source."""
        return first_few(self.targets, 3) + (f" from {self.source}" if self.source else "")

    def parts(self, stage: PartSpec | None = None) -> list[PartSpec]:
        return [*self.method.methods, self.weighting, *filter(None, [stage])]

    def recipe(self, stage: PartSpec | None = None) -> str:
        labels = [self.method.label, self.weighting.label, stage.label if stage else None]
        return "+".join(label for label in labels if label and label != DEFAULT_WEIGHTING)

    @property
    def marked_recipe(self) -> str:
        return self.recipe() + marks(self.parts())

    def all_settings(self, stage: PartSpec | None = None) -> dict[str, Any]:
        """The shared settings and the parts', named as after `--set`."""
        own = {
            f"{p.name}.{key.lower()}": value for p in self.parts(stage) for key, value in p.settings.items()
        }
        backbone = self.settings.backbone
        own |= {
            f"{backbone.partition(':')[0]}.{key}": text for key, text in backbone_fields(backbone).items()
        }
        return self.settings.model_dump(mode="json") | own

    def __str__(self) -> str:
        return f"{self.marked_recipe}, target {self.place}, seed {self.seed}"
