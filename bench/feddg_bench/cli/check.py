"""`bench check`."""

import logging
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from feddg_bench.cli.flags import Device, Traceback, flag
from feddg_bench.config.layers import flatten
from feddg_bench.config.request import assignments
from feddg_bench.errors import InputError

_WORDS = {True: "ok", False: "FAILED", None: "skipped"}


def check(
    file: Annotated[
        Path,
        typer.Argument(help="A file with your own method, weighting, stage or backbone.", metavar="FILE.py"),
    ],
    set: Annotated[
        list[str] | None,
        flag("A setting of the tiny runs or of a part, such as backbone=resnet18.", "KEY=VALUE"),
    ] = None,
    device: Device = "cpu",
    traceback: Traceback = False,
) -> None:
    """Check in a few tiny rounds that each part in a file repeats, resumes and would run on a GPU."""
    from feddg_bench.config.plugins import describe
    from feddg_bench.config.registry import Registry

    installed, settings = Registry().parts, flatten(assignments(set or [], "--set"))
    names = [name for name, part in Registry([file]).parts.items() if part is not installed.get(name)]
    if not names:
        raise InputError(f"{file} has no method, weighting or stage to check.")
    for key in settings:
        if key.rpartition(".")[0] not in ("", *names):
            raise InputError(f"--set {key} is for no part of {file}, which has {', '.join(names)}.")

    logging.getLogger("feddg_bench").setLevel(logging.WARNING)  # Its tiny runs' progress is noise here.
    failed = []
    for name in names:
        try:
            failed += [] if _conforms(name, file, settings, device) else [name]
        except Exception as error:
            if traceback or isinstance(error, InputError):
                raise
            print(f"{name}\n  FAILED  {describe(error)}")
            failed.append(name)
    print(f"\nThe check failed for: {', '.join(failed)}." if failed else "\nEvery check passed.")
    raise typer.Exit(1 if failed else 0)


def _conforms(name: str, file: Path, settings: Mapping[str, str], device: str) -> bool:
    """Print one part's verdicts as they come, and say whether all held."""
    from feddg_bench.config.registry import Registry
    from feddg_bench.testing.conformance import verdicts
    from feddg_bench.testing.stacks import stack_partners, stack_verdicts

    for check in (verdicts, stack_verdicts):
        for case, findings in groupby(check(name, [file], settings, device), lambda verdict: verdict.case):
            print(case)
            for _, held, finding in findings:
                print(f"  {_WORDS[held]:8}{finding}", flush=True)
                if held is False:
                    return False
    for other, problem in stack_partners(name, Registry([file])).items():
        if problem:
            print(f"{name} can't stack with {other}: {problem}")
    return True
