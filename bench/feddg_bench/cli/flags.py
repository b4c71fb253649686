"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar)


Data = Annotated[
    Path | None,
    flag("A data set's folder, or a folder of data sets. Default: $FEDDG_BENCH_DATA, else ./data.", "DIR"),
]
Cache = Annotated[
    Path | None, flag("For decoded images. Default: $FEDDG_BENCH_CACHE, else ~/.cache/feddg-bench.", "DIR")
]
Results = Annotated[Path, flag("The store of runs.", "DIR")]
Plugins = Annotated[
    list[Path] | None, flag("A file with your own method, weighting or stage.", "FILE.py", "--plugin")
]
Device = Annotated[str, flag("auto, cpu, cuda, cuda:N or mps.", "D")]
Traceback = Annotated[bool, flag("Show where an error was raised.", None, "--traceback")]
Select = Annotated[str, flag("Which round counts: source-val, last or oracle.", "RULE")]
Baseline = Annotated[
    str | None, flag("Compare every recipe with this one, in place of x+ga with x.", "RECIPE")
]

OnlyDatasets = Annotated[str, flag("Only these data sets.", "NAMES")]
OnlyMethods = Annotated[str, flag("Only these recipes.", "R1,R2")]
OnlyTargets = Annotated[str, flag("Only these targets.", "D1,D2")]
OnlySeeds = Annotated[str, flag("Only these seeds.", "0,1,2")]
Where = Annotated[list[str] | None, flag("Only runs with this setting or preset.", "KEY=VALUE")]
