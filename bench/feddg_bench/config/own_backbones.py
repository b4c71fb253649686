"""A `Backbone` with its fields, as the text of the setting `backbone`: `labnet:width=96`."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from feddg_bench.config import plugins
from feddg_bench.config.layers import Layers
from feddg_bench.config.recipe import part_name
from feddg_bench.config.settings import backbone_fields
from feddg_bench.config.values import as_text, convert
from feddg_bench.errors import InputError
from feddg_bench.hooks.parts import Backbone

if TYPE_CHECKING:
    from feddg_bench.config.registry import Registry


def own_backbone_text(layers: Layers, registry: "Registry") -> str | None:
    """Spell out the user's own backbone with all of its fields, if the settings name one."""
    typed = layers.settings().backbone
    if (name := part_name(typed.partition(":")[0])) not in plugins.backbones:
        return None
    if "pretrained" in layers.changes:
        raise InputError(f"pretrained has no use with {name}, whose `build` gives its weights. Drop it.")
    flagged = {k.rpartition(".")[2]: v for k, v in layers.changes.items() if k.rpartition(".")[0] == name}
    part, text = registry.create(name, backbone_fields(typed) | flagged), name
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        if isinstance(value, Path):
            raise InputError(
                f"{name}.{field.name} is a file. Give a backbone's file with --set weights=FILE."
            )
        if re.search(r":\w+=", as_text(value)):
            raise InputError(
                f"{name}.{field.name} can't hold a colon before KEY=, which would read as a field."
            )
        text += f":{field.name.lower()}={as_text(value)}"
    return text


def own_backbone(text: str) -> Backbone | None:
    """Make the part that a setting's text spells out, if it is the user's own."""
    if not (part := plugins.backbones.get(name := text.partition(":")[0])):
        return None
    hints, given = get_type_hints(part, include_extras=True), backbone_fields(text)
    values: dict[str, Any] = {
        field.name: convert(f"{name}.{field.name}", given[field.name.lower()], hints[field.name])
        for field in dataclasses.fields(part)
        if field.name.lower() in given
    }
    return part(**values)
