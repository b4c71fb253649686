"""A suite's protocol in words, for a paper's appendix. It says only what applies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from feddg_bench.config.settings import backbone_fields, unused_settings
from feddg_bench.config.spaces import range_text
from feddg_bench.reporting import captions
from feddg_bench.reporting.notes import distinct, row_notes
from feddg_bench.reporting.suites.panels import Panel
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.table import Cell, Table
from feddg_bench.reporting.wording import TOPICS, in_order, in_words, name_within, value_text
from feddg_bench.results.results import Results
from feddg_bench.results.rows import Row

_AVERAGES = (
    "An average is taken over the targets for each seed first, and its spread is over those averages."
    " SD is the sample standard deviation over n seeds, and the standard error is SD/√n."
)
_GAINS = (
    "A gain's interval is Student's t over paired seeds, and gives the verdict on these domains. That on a"
    " new domain treats domains and seeds as crossed random effects."
)


def protocol_table(suite: Suite, panels: Sequence[Panel], main: Table) -> Table | None:
    """What all rows share, by topic, and then what each row adds."""
    blocks = {panel.place(heading): block for panel in panels for heading, block in panel.blocks.items()}
    if suite.title or not blocks:
        return None
    shared = _lines({place: dict(_topics(block)) for place, block in blocks.items()})
    shared.append([Cell("Statistics"), Cell(f"{_AVERAGES} {_GAINS}" if suite.baseline else _AVERAGES)])
    own = _lines({place: dict(_additions(block)) for place, block in blocks.items()})
    return Table(
        f"{main.name}-protocol",
        f"The protocol behind this table: {main.caption}",
        ["Topic", "Setting"],
        shared + own,
        "pp",
        rules={len(shared)},
        notes=row_notes(*blocks.values()),
        heading=f"Protocol: {suite.heading}",
        label=suite.label and f"{suite.label}-protocol",
        drawn_rules=True,
    )


def _lines(by_place: dict[str, dict[str, str]]) -> list[list[Cell]]:
    """A line for each term. Its text names the data sets and blocks only if they differ."""
    lines = []
    for term in distinct(term for texts in by_place.values() for term in texts):
        places = defaultdict(list)
        for place, texts in by_place.items():
            places[texts.get(term, "")].append(place)
        is_alike = len(places) == 1
        pieces = [
            text if is_alike else f"{' and '.join(own)}: {text}" for text, own in places.items() if text
        ]
        if pieces:
            lines.append([Cell(term), Cell(" ".join(pieces))])
    return lines


def _sentence(phrases: Sequence[str], capital: bool = True) -> str:
    text = "; ".join(filter(None, phrases))
    return text and f"{text[0].upper() if capital else text[0]}{text[1:]}."


def _topics(block: Results) -> Iterator[tuple[str, str]]:
    data, settings, tuning = block.data, block.spec.settings, block.rows[0].tuning
    idle = set.intersection(*map(_idle, block.rows))
    shared = {name: value for name, value in block.shared_settings.items() if name not in idle}
    said = {
        topic: _sentence([in_words(name, shared[name]) for name in names if name in shared], topic != "Model")
        for topic, names in TOPICS.items()
    }
    counts = f"{data.images:,} images in {len(data.classes)} classes, with the {data.split} split"
    skipped = f", less {data.skipped} that could not be read" if data.skipped else ""
    precisions = " and ".join(sorted({used.precision for used in block.environments(*block.rows)}))
    yield "Data", captions.sentences(
        f"{captions.data_title(data)}: {counts}{skipped} (fingerprint {data.fingerprint[:8]}).",
        said["Data"],
        captions.fixed_split_text(data),
        captions.copies_text(block),
    )  # fmt: skip
    yield "Targets", f"{', '.join(block.targets)}."
    yield "Seeds", f"{', '.join(map(str, sorted(set(block.runs.seed))))}."
    yield (
        "Clients",
        captions.sentences("The data names them." if data.natural_clients else "", said["Clients"]),
    )
    yield "Model", captions.sentences(said["Model"], captions.SEEN_BY_CLIP if settings.has_clip else "")
    yield "Training", captions.sentences(said["Training"], precisions and f"Computed in {precisions}.")
    yield "Optimiser", said["Optimiser"]
    selection = captions.selection_text(block).removeprefix("Selection: ").removesuffix(".")
    yield "Selection", _sentence([selection])
    yield "Validation", said["Validation"]
    if tuning:
        budget = _sentence([captions.tuning_text(block).removeprefix("Tuned: ").removesuffix(".")])
        ranges = [_searched(block.rows[0], name) for name in _searched_by_all(block)]
        yield (
            "Tuning",
            captions.sentences(budget, _sentence(ranges) and f"Searched: {_sentence(ranges, capital=False)}"),
        )


def _idle(row: Row) -> set[str]:
    """The shared settings that have no effect on a row."""
    settings = row.spec.settings
    idle = {*unused_settings(settings), *row.spec.data.idle_settings}
    if settings.clients or row.spec.data.natural_clients:
        idle.add("clients_per_domain")
    if settings.weights:
        idle.add("pretrained")
    if not row.spec.method.trains:
        idle |= {*TOPICS["Optimiser"], "batch_size"}
    return idle


def _searched_by_all(block: Results) -> list[str]:
    first, *others = [row.tuning.space for row in block.rows if row.tuning and not row.like] or [{}]
    return [
        name
        for name in sorted(first)
        if "." not in name and all(own.get(name) == first[name] for own in others)
    ]


def _searched(row: Row, name: str) -> str:
    assert row.tuning
    return f"{name_within(row, name)} ({range_text(row.tuning.space[name])})"


def _additions(block: Results) -> Iterator[tuple[str, str]]:
    """Yield each row's title, with its parts' settings and the shared ones that it has its own value of."""
    common = _searched_by_all(block)
    for row in block.rows:
        said = {*block.shared_settings, *row.searched, *_idle(row)}
        phrases = [
            in_words(name, value) if "." not in name else f"{name_within(row, name)} = {value_text(value)}"
            for name in in_order(row.settings)
            if name not in said
            and (value := row.settings[name]) is not None
            and not _is_of_the_backbone(row, name)
        ]
        if row.like and row.searched:
            names = ", ".join(name_within(row, name) for name in in_order(row.searched))
            phrases.append(f"{names} as chosen for {row.like.recipe}")
        elif searched := [_searched(row, name) for name in in_order(row.searched) if name not in common]:
            phrases.append(f"searched: {'; '.join(searched)}")
        yield row.title, _sentence(phrases, capital=False)


def _is_of_the_backbone(row: Row, name: str) -> bool:
    backbone = row.spec.settings.backbone
    return bool(backbone_fields(backbone)) and name.startswith(f"{backbone.partition(':')[0]}.")
