"""Flags that several commands share, and what is said of one that is given twice."""

import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperGroup

from feddg_bench.config.request import assignments
from feddg_bench.config.study import Flag, Resources, Study, flag_name, flags_of

log = logging.getLogger(__name__)

Command = Callable[..., None]
_FLAGS = flags_of(Study) | flags_of(Resources)


class WarningOfRepeats(TyperGroup):
    """Warns when a flag of one value is repeated. The last counts, for scripts that append to a command."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        resolved = super().resolve_command(ctx, args)
        command: Any = self
        while args and args[0] in getattr(command, "commands", {}):
            command, args = command.commands[args[0]], args[1:]
        # A resilient parser leaves bad usage for the command itself to refuse.
        parser = command.make_parser(Context(command, ctx, resilient_parsing=True))
        values, _, given = parser.parse_args(list(args))
        for option, count in Counter(given).items():
            name, last = option.opts[0], values.get(option.name)
            if count > 1 and not option.multiple and not option.is_flag:
                log.warning(f"{name} is given {count} times, and takes one value. Only '{last}' counts.")
            elif name in ("--set", "--slurm"):
                by_key = {text.partition("=")[0].strip(): text for text in last}
                for text in (text for text in last if text not in by_key.values()):
                    log.warning(f"{name} {text} has no effect, as a later {name} gives the same key.")
        return resolved


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar)


def added_up(lists: list[str] | None) -> str:
    """Join the lists that a repeated flag was given."""
    return ",".join(lists or [])


def with_flags(*fields: str) -> Callable[[Command], Command]:
    """Fill a command's `**options` from the flags of these fields of `Study` and `Resources`, or of all."""
    fields = fields or tuple(_FLAGS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_values(**given: Any) -> None:
            typed = {name: given.pop(name) for name in fields}
            command(**given, **{k: _value(k, _FLAGS[k], own) for k, own in typed.items() if own is not None})

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, fields)]
        with_values.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_values.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_values

    return decorate


def _option(field: str) -> Any:
    own = _FLAGS[field]
    return flag(own.help, own.metavar, flag_name(field, own))


def _parameter(field: str) -> inspect.Parameter:
    declared = inspect.signature(Study if field in Study.model_fields else Resources).parameters[field]
    kind, default = declared.annotation.__origin__, declared.default
    if _FLAGS[field].takes != "one":
        kind, default = list[str] | None, None
    return inspect.Parameter(
        field, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, _option(field)]
    )


def _value(field: str, own: Flag, typed: Any) -> Any:
    if field == "slurm":  # Some of sbatch's options take no value.
        switches = dict.fromkeys((text for text in typed if text.strip() and "=" not in text), "")
        return switches | assignments((text for text in typed if text not in switches), "--slurm")
    if own.takes == "pairs":
        return assignments(typed, flag_name(field, own))
    return added_up(typed) if own.takes == "commas" else typed


Cache = Annotated[Path | None, _option("cache")]
Plugins = Annotated[list[Path] | None, _option("plugins")]
Select = Annotated[str | None, _option("select")]
Baseline = Annotated[str | None, _option("baseline")]
Margin = Annotated[float | None, _option("margin")]
Device = Annotated[str, _option("device")]
Traceback = Annotated[bool, _option("traceback")]
Stores = Annotated[
    list[Path] | None,
    flag("A store of runs, or a bundle to read. Repeat it for several. Default: results/runs.", "DIR"),
]

OnlyDatasets = Annotated[list[str] | None, flag("Only these data sets.", "NAMES")]
OnlyMethods = Annotated[list[str] | None, flag("Only these recipes.", "R1,R2")]
OnlyTargets = Annotated[list[str] | None, flag("Only these targets.", "D1,D2")]
OnlySeeds = Annotated[list[str] | None, flag("Only these seeds.", "0,1,2")]
Where = Annotated[
    list[str] | None,
    flag("Only runs with this setting, preset or code. Repeat a key for either value.", "KEY=VALUE"),
]
