"""`bench list`: what can be trained, and on what."""

import dataclasses
import textwrap

from feddg_bench.cli import flags


def list_parts(plugin: flags.Plugins = None, traceback: flags.Traceback = False) -> None:
    """Show the methods, weightings and stages, with their settings, and the presets and data sets."""
    from feddg_bench.config.layers import PRESETS, preset_settings
    from feddg_bench.config.plugins import code_digest
    from feddg_bench.config.registry import KINDS, Registry, kind_of
    from feddg_bench.config.shipped import is_built_in_name
    from feddg_bench.config.values import as_text
    from feddg_bench.data.catalog import KNOWN
    from feddg_bench.data.readers.wilds import WILDS
    from feddg_bench.hooks.parts import Method
    from feddg_bench.hooks.stacking import hooks_of, owns
    from feddg_bench.store.identity import CUSTOM

    def show(label: str, text: str) -> None:
        print(
            textwrap.fill(
                text,
                110,
                initial_indent=f"  {label:<15} ",
                subsequent_indent=" " * 18,
                break_on_hyphens=False,
            )
        )

    parts = Registry(plugin or []).parts
    for kind in (kind for kind in KINDS if kind in map(kind_of, parts.values())):
        print(f"{kind.capitalize()}s")
        if kind == "method":
            print("  Methods stack, as in am+fedsr, unless two need one hook for themselves. Those have a !.")
        for name in sorted(name for name, part in parts.items() if kind_of(part) == kind):
            part = parts[name]
            summary = (part.__doc__ or "").strip().partition("\n")[0]
            # A dataclass with no docstring is given its signature as one.
            summary = part.title if not summary or summary.startswith(f"{part.__name__}(") else summary
            is_custom = code_digest(part) and any(map(is_built_in_name, (name, part.title)))
            show(name, f"{CUSTOM} {summary}" if is_custom else summary)
            defaults = [
                f"{f.name}={'?' if f.default is dataclasses.MISSING else as_text(f.default)}"
                for f in dataclasses.fields(part)
            ]
            details = {
                "Settings": " ".join(defaults),
                "Own defaults": " ".join(
                    f"{k}={as_text(v)}" for k, v in getattr(part, "default_settings", {}).items()
                ),
                "Search space": "" if kind == "stage" else " ".join(part.search_space),
                "Hooks": " ".join(f"{hook}!" if owns(part, hook) else hook for hook in hooks_of(part))
                if issubclass(part, Method)
                else "",
                "Shares": "" if kind == "backbone" else part.shares or "nothing beyond weights",
                "Source": part.citation,
            }
            for label in filter(details.get, details):
                show("", f"{label}: {details[label]}")
        print()
    print("Presets")
    for preset in PRESETS:
        show(preset, " ".join(f"{name}={as_text(value)}" for name, value in preset_settings(preset)))
    print("\nData sets")
    show("digits", "embedded")
    for known in KNOWN.values():
        show(known.name, ", ".join(f"{domain.name} ({domain.letter})" for domain in known.domains))
    for wilds in WILDS.values():
        show(wilds.name, "as WILDS distributes it")
