"""What can be wrong with a data set that was read whole: warnings, and reasons to refuse it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from feddg_bench.config.settings import Settings
from feddg_bench.data.catalog import KnownSet
from feddg_bench.data.listing import LAYOUT, Item
from feddg_bench.data.names import splits_among, splits_of_one_domain
from feddg_bench.errors import InputError, first_few
from feddg_bench.store.identity import DataSpec

_MOST_NAMED = 12


def unusual_counts(known: KnownSet, items: Sequence[Item]) -> list[str]:
    """Warn if a named set's numbers of images or classes differ from the published ones."""
    counts, classes = Counter(item.domain for item in items), len({item.label for item in items})
    odd = []
    if len(items) != known.total:
        for domain in known.domains:
            if counts[domain.name] not in domain.counts:
                odd.append(f"{domain.name} has {counts[domain.name]:,} images, not {domain.counts[0]:,}")
    if classes != known.class_count:
        odd.append(f"there are {classes} classes, not {known.class_count}")
    return [f"This copy of {known.title} differs from the published one: {'; '.join(odd)}."] if odd else []


def require_whole_domains(domains: Sequence[str]) -> None:
    """Refuse domains such as `photo_train` and `photo_test`, which would put a target among its sources."""
    if parts := splits_of_one_domain(domains):
        raise InputError(
            f"The domains {first_few(parts)} are named like splits of one domain, so a target would be among"
            " its own sources. Give them one name, with the split in a folder below it or in a column"
            " 'split'. If they are different domains, rename them."
        )


def domains_named_as_splits(domains: Sequence[str]) -> list[str]:
    """Warn of domains such as Coloured MNIST's `train1` and `test`, whose names give them no role."""
    splits = splits_among(domains)
    if len(set(splits.values())) < 2:
        return []
    return [
        f"The domains {first_few(list(splits))} are named like splits, but each counts as a whole domain."
    ]


def absent_classes(spec: DataSpec, items: Sequence[Item]) -> list[str]:
    """Warn of each domain that lacks a class."""
    present = {(item.domain, item.label) for item in items}
    absent = {
        domain: [label for label in spec.classes if (domain, label) not in present] for domain in spec.domains
    }
    lacking = [domain for domain, labels in absent.items() if labels]
    if len(lacking) > _MOST_NAMED:
        return [f"{len(lacking)} of the {len(spec.domains)} domains lack some classes: {first_few(lacking)}."]
    return [f"{domain} has no images of {first_few(absent[domain])}." for domain in lacking]


def exact_copies(items: Sequence[Item]) -> list[str]:
    """Warn of files with equal content, by whether their domains, splits or labels differ."""
    counts = Counter(item.digest for item in items)
    groups = defaultdict(list)
    for item in items:
        if counts[item.digest] > 1:
            groups[item.digest].append(item)
    kinds = defaultdict(list)
    for group in groups.values():
        differing = [
            name for name in ("domain", "split", "label") if len({getattr(i, name) for i in group}) > 1
        ]
        kinds[f"across {differing[0]}s" if differing else "within a class"].append(first_few(group, 3, " = "))
    return [
        f"{len(found)} image(s) have exact copies {kind}: {first_few(found, 3, '; ')}."
        for kind, found in kinds.items()
    ]


def require_classes_to_learn(
    spec: DataSpec, items: Sequence[Item], targets: Sequence[str], settings: Settings
) -> None:
    """Refuse an empty domain, a single class, and a target whose classes no source trains on."""
    present, trained = defaultdict(set), defaultdict(set)
    for domain, label, split in {(item.domain, item.label, item.split) for item in items}:
        present[domain].add(label)
        if split == "train":
            trained[label].add(domain)
    if empty := [domain for domain in spec.domains if not present[domain]]:
        raise InputError(f"The domain {empty[0]} has no readable image.")
    if len(spec.classes) < 2:
        raise InputError(f"{spec.title} has one class, '{spec.classes[0]}'. {LAYOUT}")
    usable = set(settings.sources or spec.domains) - set(settings.val_domains)
    for target in [*targets, *settings.val_domains, *spec.fixed_validation]:
        sources = usable - {target}
        learnt = sorted(label for label, domains in trained.items() if not domains.isdisjoint(sources))
        if not learnt:
            raise InputError(f"With {target} held out, no training images are left. Mark some as train.")
        if present[target].isdisjoint(learnt):
            role = "target" if target in targets else "validation domain"
            raise InputError(
                f"The {role} {target} shares no class with the sources' training images. It has"
                f" {first_few(sorted(present[target]))}, and they have {first_few(learnt)}. Classes match by"
                f" name. {LAYOUT}"
            )
