"""Flags that several commands share, and what is said of one that is given twice."""

import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperGroup

log = logging.getLogger(__name__)


class WarningOfRepeats(TyperGroup):
    """Warns when a flag overrides itself. The last counts, as scripts that append to a command rely on."""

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
            elif name in ("--set", "--slurm", "--vary"):
                by_key = {text.partition("=")[0].strip(): text for text in last}
                for text in (text for text in last if text not in by_key.values()):
                    log.warning(f"{name} {text} has no effect, as a later {name} gives the same key.")
        return resolved


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar)


Dataset = Annotated[str, flag("A named set, a folder, a CSV or TSV manifest, or Parquet files.", "NAME|PATH")]
Data = Annotated[
    Path | None,
    flag("A data set's folder, or a folder of data sets. Default: $FEDDG_BENCH_DATA, else ./data.", "DIR"),
]
Cache = Annotated[
    Path | None,
    flag("For decoded images and features. Default: $FEDDG_BENCH_CACHE, else ~/.cache/feddg-bench.", "DIR"),
]
Results = Annotated[Path, flag("The store of runs.", "DIR")]
Stores = Annotated[
    list[Path] | None, flag("A store of runs. Repeat it for several. Default: results/runs.", "DIR")
]
Plugins = Annotated[
    list[Path] | None, flag("A file with your own method, weighting or stage.", "FILE.py", "--plugin")
]
Device = Annotated[str, flag("auto, cpu, cuda, cuda:N or mps.", "D")]
Traceback = Annotated[bool, flag("Show where an error was raised.", None, "--traceback")]
Select = Annotated[
    str | None,
    flag(
        "Which round counts: source-val, val-domain, last or oracle. Default: source-val, or the suite's.",
        "RULE",
    ),
]
Baseline = Annotated[
    str | None,
    flag("Compare every recipe with this one, in place of each weighting with its controls.", "RECIPE"),
]
Sources = Annotated[
    str, flag("The domains that are trained on. One training then serves every target.", "D1,D2")
]
ValDomains = Annotated[str, flag("Domains that only --select val-domain reads.", "D1,D2")]
Split = Annotated[
    str | None, flag("leave-one-out, or fixed to take the roles from a manifest with WILDS's splits.", "MODE")
]
Classes = Annotated[
    str, flag("Keep only these classes: names, a file of names, or fedbn for DomainNet.", "A,B|FILE")
]

OnlyDatasets = Annotated[str, flag("Only these data sets.", "NAMES")]
OnlyMethods = Annotated[str, flag("Only these recipes.", "R1,R2")]
OnlyTargets = Annotated[str, flag("Only these targets.", "D1,D2")]
OnlySeeds = Annotated[str, flag("Only these seeds.", "0,1,2")]
Where = Annotated[
    list[str] | None,
    flag("Only runs with this setting, preset or code. Repeat a key for either value.", "KEY=VALUE"),
]
