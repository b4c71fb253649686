"""Giving each domain its role: source, validation domain or target."""

from collections import defaultdict
from collections.abc import Sequence

from feddg_bench.config.request import rejoin
from feddg_bench.config.settings import Settings
from feddg_bench.data.catalog import Domain
from feddg_bench.data.listing import Listing
from feddg_bench.data.names import IN_DOMAIN_SPLITS, key
from feddg_bench.errors import InputError, first_few, unknown


def domains_of(listing: Listing) -> Sequence[Domain]:
    """Return the domains, in the order of the tables' columns."""
    present = {item.domain for item in listing.items}
    if not listing.known:
        return [Domain(name, name) for name in sorted(present, key=key)]
    if absent := [domain.name for domain in listing.known.domains if domain.name not in present]:
        raise InputError(
            f"'{listing.location}' has no images of {listing.known.title}'s {first_few(absent)}."
        )
    return listing.known.domains


def choose_domains(domains: Sequence[Domain], wanted: Sequence[str], role: str) -> list[str]:
    """Return the domains that these names or letters stand for."""
    names = [domain.name for domain in domains]
    by_key = {key(text): d.name for d in reversed(domains) for text in (d.name, d.letter, *d.spellings)}
    chosen: list[str] = []
    for name in rejoin(wanted, names):
        if not (match := by_key.get(key(name))):
            raise unknown("domain", name, names)
        if match in chosen:
            raise InputError(f"The {role} {match} is given twice.")
        chosen.append(match)
    return chosen


def choose_roles(
    listing: Listing, settings: Settings, wanted: Sequence[str] | None
) -> tuple[Settings, list[str]]:
    """Return the settings with their domains in one spelling and order, and the targets."""
    if settings.fixed_split and (settings.sources or settings.val_domains):
        raise InputError(
            "--split fixed takes the roles from the data. Drop it, or --sources and --val-domains."
        )
    domains = domains_of(listing)
    names = [domain.name for domain in domains]
    sources = choose_domains(domains, settings.sources, "source")
    validation = choose_domains(domains, settings.val_domains, "validation domain")
    if both := [name for name in sources if name in validation]:
        raise InputError(f"{both[0]} is both a source and a validation domain. Give it one role.")
    roles = dict.fromkeys(sources, "a source") | dict.fromkeys(validation, "a validation domain")
    if settings.fixed_split:
        roles = {name: "a source of the fixed split" for name in names if name not in listing.fixed_targets}
        roles |= dict.fromkeys(listing.fixed_validation, "the fixed split's validation domain")
    free = [name for name in names if name not in roles]
    targets = choose_domains(domains, wanted, "target") if wanted else free
    if taken := [name for name in targets if name in roles]:
        raise InputError(f"{taken[0]} is {roles[taken[0]]}, so it can't be a target. Give it one role.")
    if not free:
        raise InputError("Every domain is a source or a validation domain, so none is left as the target.")
    if len(free) < 2 and not (sources or settings.fixed_split):
        raise InputError(f"With {free[0]} as the target, no source is left. Name fewer validation domains.")
    in_order = {
        "sources": tuple(sorted(sources, key=names.index)),
        "val_domains": tuple(sorted(validation, key=names.index)),
    }
    return settings.model_copy(update=in_order), targets


def has_fixed_split(listing: Listing) -> bool:
    return listing.from_wilds or any(item.split in IN_DOMAIN_SPLITS for item in listing.items)


def set_aside_fixed_split(listing: Listing) -> None:
    """Forget a split that describes one choice of target, so that each domain can be left out in turn."""
    listing.warnings.append(
        f"{listing.location.name} has a fixed split in WILDS's form, which is set aside: each domain is left"
        " out in turn, with a seeded split. To use the file's own roles, add --split fixed."
    )
    for item in listing.items:
        item.split = None


def apply_fixed_split(listing: Listing) -> None:
    """Take the roles from WILDS's five splits. All of `val` becomes one domain, and so does all of `test`."""
    domains: dict[str | None, set[str]] = defaultdict(set)
    for split, domain in {(item.split, item.domain) for item in listing.items}:
        domains[split if split in (None, "val", "test") else "train"].add(domain)
    where, form = listing.location, "train, id_val and id_test for the sources, and val and test for others"
    if domains[None]:
        raise InputError(
            f"--split fixed needs a split for every image, and '{where}' gives none to some. Name a manifest"
            f" whose column split has {form}. Or give the roles with --sources, --val-domains and --targets."
        )
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        if shared := sorted(domains[first] & domains[second]):
            raise InputError(
                f"In '{where}', {first_few(shared)} has both {first} and {second} images. --split fixed gives"
                f" each domain one role, and takes {form}."
            )
    if absent := [split for split in ("train", "test") if not domains[split]]:
        raise InputError(f"'{where}' has no {absent[0]} images, which --split fixed needs.")

    held_out = {split: sorted(domains[split]) for split in ("val", "test") if domains[split]}
    names = {
        split: own[0] if len(own) == 1 else f"{len(own)} {split} domains" for split, own in held_out.items()
    }
    if any(len(own) > 1 for own in held_out.values()):
        listing.title, listing.known = listing.full_title, None
    for item in listing.items:
        if item.split in names:
            item.domain, item.split = names[item.split], "test"
        else:
            item.split = IN_DOMAIN_SPLITS.get(item.split or "", item.split)
    if "val" in names:
        listing.fixed_validation = [names["val"]]
    listing.fixed_targets = [names["test"]]
    listing.split_origin = "fixed"


def set_aside_clients(listing: Listing, settings: Settings) -> None:
    """Let settings that deal images to clients take the place of the clients that the data names."""
    dealing = [name for name in ("clients", "label_skew", "domain_mix") if getattr(settings, name)]
    if settings.clients_per_domain > 1:
        dealing.append("clients_per_domain")
    if dealing and any(item.client for item in listing.items):
        listing.warnings.append(f"The column client is not used, because {dealing[0]} deals the images anew.")
        for item in listing.items:
            item.client = ""
