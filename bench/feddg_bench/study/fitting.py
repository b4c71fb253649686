"""Making a command's shared settings fit each other and the data, or refusing them."""

from collections.abc import Sequence

from feddg_bench.config.layers import Layers
from feddg_bench.config.resolve import Recipe
from feddg_bench.config.settings import CLIP, Settings, unused_settings
from feddg_bench.data.copies import has_copies
from feddg_bench.data.listing import Listing
from feddg_bench.data.partition import count_clients
from feddg_bench.data.roles import choose_roles, domains_of
from feddg_bench.data.splits import federations
from feddg_bench.data.table import ImageTable
from feddg_bench.errors import InputError
from feddg_bench.store.identity import DataSpec


def fit_settings(layers: Layers, recipes: Sequence[Recipe]) -> Settings:
    """Refuse the user's settings that others leave without effect, and drop the preset's."""
    settings, usual = layers.settings(), Settings()
    first, *others = (unused_settings(settings.model_copy(update=recipe.own_settings)) for recipe in recipes)
    causes = {name: cause for name, cause in first.items() if all(name in other for other in others)}
    for name, cause in causes.items():
        if layers.changes.get(name, getattr(usual, name)) != getattr(usual, name):
            raise InputError(f"{name} has no use with {cause}. Drop it, or change {cause.partition('=')[0]}.")
    dropped = list(causes)
    if settings.head == "text" and "head_lr_factor" not in layers.changes:
        dropped.append("head_lr_factor")
    settings = settings.model_copy(update={name: getattr(usual, name) for name in dropped})
    _require_consistent(settings)
    for recipe in recipes:
        _require_effect(recipe, settings.model_copy(update=recipe.own_settings))
    return settings


def _require_consistent(settings: Settings) -> None:
    if settings.views and settings.augmentation == "none":
        raise InputError("views has no use with augmentation=none. Add --set augmentation=paper.")
    if settings.head == "text" and not settings.has_clip:
        raise InputError(
            f"head=text needs a backbone={CLIP}REPO, as --preset clip has. Or --set head=linear."
        )
    if settings.val_mean == "equal" and settings.metric != "accuracy":
        raise InputError(
            f"val_mean has no use with metric={settings.metric}, which adds up the clients' counts. Drop it."
        )


def _require_effect(recipe: Recipe, settings: Settings) -> None:
    """Refuse a method that the settings don't suit, and a recipe's own setting that has no use."""
    carried = {name for choice in recipe.choices() for name in choice.shown}
    causes = unused_settings(settings)
    for method in recipe.methods:
        if method.part.needs_text and settings.head != "text":
            raise InputError(f"{method.name} needs CLIP, with head=text. Add --preset clip.")
    for name in sorted(causes.keys() & carried & recipe.own_settings.keys()):
        raise InputError(f"{recipe.methods[0].label} has a {name}, which has no use with {causes[name]}.")


def fit_clients(settings: Settings, listing: Listing) -> Settings:
    """Refuse more clients than images, and give full participation its one spelling."""
    if any(item.client for item in listing.items):
        return settings  # The number of natural clients may differ from target to target.
    held_out = 1 + len(settings.val_domains) + len(listing.fixed_validation)
    clients = count_clients(len(settings.sources) or len(domains_of(listing)) - held_out, settings)
    if clients > len(listing.items):
        raise InputError(
            f"That makes {clients:,} clients for {len(listing.items):,} images. Lower"
            f" {'clients' if settings.clients else 'clients_per_domain'}."
        )
    everyone = settings.clients_per_round == clients
    return settings.model_copy(update={"clients_per_round": None}) if everyone else settings


def fit_copies(
    data: DataSpec, settings: Settings, listing: Listing, table: ImageTable
) -> tuple[DataSpec, Settings]:
    """Note whether the data has copies. Without any, give `copies` one value, so that there is one id."""
    _, every_target = choose_roles(listing, settings, None)
    found = has_copies(table, federations(data, settings, every_target), settings)
    data = data.model_copy(update={"has_copies": found})
    return data, settings if found else settings.model_copy(update={"copies": "score"})
