"""Train at both ends of every default search range, and print source validation beside the default's.

It takes the flags of `bench run` as KEY=VALUE, and never reads a target's score:

    python benchmarks/ranges.py /tmp/ranges dataset=pacs preset=probe targets=sketch seeds=0,1
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import feddg_bench
from feddg_bench.config.registry import Registry, kind_of
from feddg_bench.config.study import study_and_resources
from feddg_bench.config.values import as_text
from feddg_bench.hooks.search import Search
from feddg_bench.study.plan import plan


def ranges_of(part: str, options: dict[str, Any]) -> Iterator[tuple[str, Search]]:
    """A part's own ranges, or for FedAvg the shared ones. None if it can't use cached features."""
    planned = plan(*study_and_resources(methods=[part], trials=1, **options))
    (row,), on_features = planned.plan.rows, options["preset"] == "probe"
    assert row.tuning
    if planned.jobs[0].features or not on_features:
        yield from (each for each in row.tuning.space.items() if part == "fedavg" or "." in each[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("flags", nargs="+", metavar="KEY=VALUE")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--parts", help="Default: every method and weighting.")
    arguments = parser.parse_args()
    flags, settings = (dict(text.split("=") for text in own) for own in (arguments.flags, arguments.set))
    dataset, settings = flags.pop("dataset"), settings | {"track_target": "false"}
    options: dict[str, Any] = flags | {"results": arguments.results, "jobs": 1}

    def score(part: str, changes: dict[str, Any]) -> str:
        try:
            runs = feddg_bench.run([part], dataset=dataset, settings=settings | changes, **options)
        except feddg_bench.RunError:
            return "diverged"
        return f"{runs.source_val.mean():.1f}"

    trained = (name for name, part in Registry().parts.items() if kind_of(part) in ("method", "weighting"))
    for part in arguments.parts.split(",") if arguments.parts else sorted(trained):
        try:
            ranges = list(ranges_of(part, options | {"datasets": [dataset], "settings": settings}))
        except feddg_bench.InputError:
            continue  # It can't run under this preset.
        for name, search in ranges:
            ends = search.values[0], search.values[-1]
            if name == "batch_size":
                ends = round(ends[0]), round(ends[1])
            scores = [f"{as_text(end)}: {score(part, {name: end})}" for end in ends]
            print(f"{name} | default: {score(part, {})} | {' | '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
