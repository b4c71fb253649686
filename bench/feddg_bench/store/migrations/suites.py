"""Suite files of format 1, which have blocks of methods. Format 2 needs no change."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from feddg_bench.config.strict import Strict

Values = dict[str, Any]


class _Variant(Strict):
    recipe: str
    published: str | None = None

    def upgraded(self) -> Values:
        return {"recipe": self.recipe, "published_as": self.published}


class _Method(_Variant):
    title: str | None = None
    on: dict[str, _Variant] = {}


class _Block(Strict):
    heading: str = ""
    methods: list[_Method] = Field(min_length=1)
    settings: Values = {}
    presets: Values = {}
    published_setting: str | None = None


class _Suite(Strict):
    format: Literal[1]
    title: str
    layout: Annotated[Literal["averages", "domains"], BeforeValidator(lambda text: str(text).lower())] = (
        "domains"
    )
    weighting: str = "ga"
    select: str | None = None
    blocks: list[_Block] = Field(min_length=1)
    published_table: int | None = None
    official_runs: bool = False


def upgrade(values: Values) -> tuple[Values, Callable[[str], str]]:
    """Return a suite's values in today's shape, and a function that puts its own keys in a message."""
    if values["format"] != 1:
        return values, lambda message: message
    old, rows, places = _Suite.checked(values), [], []
    for number, block in enumerate(old.blocks):
        shared = block.model_dump(exclude={"heading", "methods"}) | {"block": block.heading}
        for place, method in enumerate(block.methods):
            on = {dataset: variant.upgraded() for dataset, variant in method.on.items()}
            rows.append(shared | method.upgraded() | {"title": method.title or None, "on": on})
            places.append((f"blocks.{number}", f"methods.{place}"))

    def old_key(match: re.Match[str]) -> str:
        block, method = places[int(match["row"])]
        return block + (match["shared"] or f".{method}")

    has_pairs = old.weighting.strip().lower() != "none"
    upgraded = old.model_dump(exclude={"blocks"}) | {
        "format": 3,
        "title": old.title or "Measured here.",
        "layout": "methods" if old.layout == "averages" else "domains",
        "marks": ["bold"] if has_pairs else [],
        "rows": rows,
    }
    return upgraded, lambda message: re.sub(
        r"rows\.(?P<row>\d+)(?P<shared>\.settings|\.presets)?", old_key, message
    )
