"""What we know of the named data sets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from feddg_bench.data.names import key


@dataclass(frozen=True)
class Domain:
    """A domain, with the letter that heads its column and its other spellings."""

    name: str
    letter: str
    counts: tuple[int, ...] = ()
    """The numbers of images that published copies have."""
    spellings: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownSet:
    """A published data set that `--dataset` knows by name."""

    name: str
    title: str
    domains: tuple[Domain, ...]
    """In the order of the tables' columns."""
    class_count: int
    classes: tuple[str, ...] = ()
    """In the order of numbered class folders, where a layout has those."""
    folders: tuple[str, ...] = ()
    """Other names of the set's own folder."""
    lists: Mapping[str, str] = field(default_factory=dict)
    """The endings of the official lists' file names, by split."""
    validation_share: float = 0.1
    total: int | None = None
    """Another published size, for which the domains' counts aren't known."""
    domains_optional: bool = False
    """Whether people work with only some of its domains."""
    subsets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Published choices of its classes, by the names that `--classes` takes."""

    @property
    def folder_keys(self) -> set[str]:
        """The keys of all names that the set's own folder may have."""
        return {key(name) for name in (self.name, *self.folders)}

    def domain(self, name: str) -> Domain | None:
        """Return the domain of which this is a spelling."""
        return next((d for d in self.domains if key(name) in map(key, (d.name, *d.spellings))), None)

    def absent_from(self, names: Iterable[str]) -> list[str]:
        """Return the names of the set's domains that none of these spells."""
        present = set(map(self.domain, names))
        return [domain.name for domain in self.domains if domain not in present]

    def limited_to(self, names: Iterable[str]) -> "KnownSet":
        """Return the set with only these domains, under a title that says so."""
        present = set(map(self.domain, names))
        kept = tuple(domain for domain in self.domains if domain in present)
        title = f"{self.title} ({len(kept)} of {len(self.domains)} domains)"
        return self if kept == self.domains else replace(self, domains=kept, title=title)


def _location(number: int, count: int) -> Domain:
    return Domain(f"location_{number}", f"L{number}", (count,), (f"L{number}", str(number)))


_FEDBN_CLASSES = (
    "bird", "feather", "headphones", "ice_cream", "teapot", "tiger", "whale", "windmill", "wine_glass",
    "zebra",
)  # fmt: skip
_SETS = (
    KnownSet(
        "pacs",
        "PACS",
        (
            Domain("photo", "P", (1670,)),
            Domain("art_painting", "A", (2048,), ("art",)),
            Domain("cartoon", "C", (2344,)),
            Domain("sketch", "S", (3929,)),
        ),
        class_count=7,
        classes=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
        folders=("kfold", "pacs_data", "Homework3-PACS", "Homework3-PACS-master"),
        lists={"train": "train_kfold.txt", "val": "crossval_kfold.txt", "all": "test_kfold.txt"},
    ),
    KnownSet(
        "officehome",
        "OfficeHome",
        (
            Domain("product", "P", (4439,)),
            Domain("art", "A", (2427,)),
            Domain("clipart", "C", (4365,)),
            Domain("real_world", "R", (4357,)),
        ),
        class_count=65,
        folders=("OfficeHomeDataset_10072016", "OfficeHomeDataset", "office_home_dg"),
    ),
    KnownSet(
        "vlcs",
        "VLCS",
        (
            Domain("VOC2007", "V", (3376,), ("PASCAL",)),
            Domain("LabelMe", "L", (2656,)),
            Domain("Caltech101", "C", (1415,), ("CALTECH",)),
            Domain("SUN09", "S", (3282,), ("SUN",)),
        ),
        class_count=5,
        classes=("bird", "car", "chair", "dog", "person"),
    ),
    KnownSet(
        "terraincognita",
        "TerraIncognita",
        (_location(100, 4879), _location(38, 9767), _location(43, 4020), _location(46, 6122)),
        class_count=10,
        classes=(
            "bird",
            "bobcat",
            "cat",
            "coyote",
            "dog",
            "empty",
            "opossum",
            "rabbit",
            "raccoon",
            "squirrel",
        ),
        folders=("terra", "terrainc"),
        validation_share=0.2,
        total=24_330,
    ),
    KnownSet(
        "domainnet",
        "DomainNet",
        (
            Domain("clipart", "C", (48_129, 48_837), ("clip",)),
            Domain("infograph", "I", (51_605, 53_201), ("info",)),
            Domain("painting", "P", (72_266, 75_759), ("paint",)),
            Domain("quickdraw", "Q", (172_500,), ("quick",)),
            Domain("real", "R", (172_947, 175_327)),
            Domain("sketch", "S", (69_128, 70_386)),
        ),
        class_count=345,
        lists={"train": "train.txt", "val": "test.txt"},
        domains_optional=True,
        subsets={"fedbn": _FEDBN_CLASSES},
    ),
    KnownSet(
        "office31",
        "Office-31",
        (Domain("amazon", "A", (2817,)), Domain("dslr", "D", (498,)), Domain("webcam", "W", (795,))),
        class_count=31,
        folders=("office",),
        domains_optional=True,
    ),
)
KNOWN = {known.name: known for known in _SETS}


def recognise(domains: Iterable[str], classes: Iterable[str]) -> KnownSet | None:
    """Return the named set that has just these domains, and no class that it shouldn't."""
    domains, labels = set(domains), set(map(key, classes))
    for known in _SETS:
        if {known.domain(name) for name in domains} == set(known.domains):
            allowed = {*known.classes, *map(str, range(known.class_count))}
            classes_fit = labels <= allowed if known.classes else len(labels) == known.class_count
            if classes_fit:
                return known
    return None
