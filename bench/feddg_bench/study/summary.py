"""What a command says of its plan before it trains."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from feddg_bench.config.spaces import range_text
from feddg_bench.errors import first_few
from feddg_bench.models.text import prompts
from feddg_bench.study.building import BuiltRow
from feddg_bench.study.workload import workload

_MOST_PROMPTS = 8


def summary(rows: Sequence[BuiltRow], device: str) -> list[str]:
    """A paragraph for each data set."""
    by_data = defaultdict(list)
    for row in rows:
        data, block = row.planned.spec.data, row.block
        preset = f"Preset {block.study.preset}{block.why_this_preset}, on {device}."
        by_data[f"{data.title}: {data.images:,} images, {data.split} split. {preset}"].append(row)
    return [
        " ".join(dict.fromkeys([start, _parameters(own), *_prompts(own), *_caching(own), *_search(own)]))
        for start, own in by_data.items()
    ]


def _parameters(rows: Sequence[BuiltRow]) -> str:
    methods: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        methods[f"{row.build.trainable_parameters:,} of {row.build.parameters:,}"][
            row.planned.spec.method.label
        ] = None
    counts = [f"{count} ({first_few(list(own), 3)})" for count, own in methods.items()]
    return f"Parameters that train: {first_few(counts if len(methods) > 1 else list(methods), 6, '; ')}."


def _prompts(rows: Sequence[BuiltRow]) -> Iterator[str]:
    """Show each prompt for classes from the first to the last, so that misread words are seen."""
    for spec in (row.planned.spec for row in rows if row.planned.spec.data.class_words):
        texts = prompts(spec.settings.prompt, spec.data.class_words)
        places = {place * (len(texts) - 1) // (_MOST_PROMPTS - 1) for place in range(_MOST_PROMPTS)}
        pairs = ", ".join(f"{spec.data.classes[place]}: '{texts[place]}'" for place in sorted(places))
        yield f"Prompts: {pairs}."


def _caching(rows: Sequence[BuiltRow]) -> Iterator[str]:
    """Say what the rows pay that can't read cached features."""
    for row in {row.planned.spec.method.name: row for row in rows if not row.job.features}.values():
        spec = row.planned.spec
        if row.build.why_uncached:
            yield (
                f"{'+'.join(each.name for each in spec.method.methods)} runs without cached features,"
                f" as it {row.build.why_uncached}:"
                " each run puts"
                f" at least {workload(row.job).images(spec):,.0f} images through the backbone, where"
                " the cache"
                f" takes {spec.data.images * (1 + spec.settings.views):,} once for all runs."
            )
        elif spec.settings.train in ("head", "adapter"):
            yield "Each step runs the frozen backbone on a fresh augmentation. Set views to cache features."


def _search(rows: Sequence[BuiltRow]) -> Iterator[str]:
    if not (tunings := [row.planned.tuning for row in rows if row.planned.tuning]):
        return
    ranges = dict.fromkeys(
        f"{name} ({range_text(own)})" for each in tunings for name, own in each.space.items()
    )
    if tunings[0].search == "once":
        yield f"{tunings[0].trials} trial(s) for each recipe and target, and then the best on each seed."
    else:
        yield f"{tunings[0].trials} trial(s) for each recipe, target and seed."
    yield f"Searched: {'; '.join(ranges) or 'nothing'}."
    if stages := sorted({row.planned.stage.name for row in rows if row.planned.stage}):
        yield f"Validation can't choose a stage's settings, so those of {', '.join(stages)} stay as given."
    if held := sorted({name for each in tunings for name in each.held}):
        yield f"Held where you gave them: {', '.join(held)}."
