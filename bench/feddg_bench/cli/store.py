"""The commands that look after a store: `status`, and `store merge`, `prune` and `verify`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from feddg_bench.cli import flags
from feddg_bench.cli.flags import flag
from feddg_bench.config.study import KEEP_MODELS, RESULTS
from feddg_bench.errors import InputError, unknown

app = typer.Typer(help="Merge, prune and verify stores of runs.", no_args_is_help=True, rich_markup_mode=None)


def _each(results: list[Path] | None, may_be_empty: bool = False) -> list[Path]:
    """List the stores that were named, each once, after checking all of them."""
    from feddg_bench.store.runs import require_store, run_folders

    stores = list({store.resolve(): store for store in results or [RESULTS]}.values())
    for store in stores:
        (run_folders if may_be_empty else require_store)(store)
    return stores


def status(results: flags.Stores = None, traceback: flags.Traceback = False) -> None:
    """Show which runs are done, running, queued, stopped or failed, and why, and their sizes."""
    from feddg_bench.reporting.tables.render import as_text
    from feddg_bench.reporting.tables.status import status_table
    from feddg_bench.store.bundle import as_stores

    if results in (None, [RESULTS]) and not RESULTS.exists():
        print("No runs yet.")
    else:
        print(as_text(status_table(_each(as_stores(results or []), may_be_empty=True))), end="")


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(help="The stores to copy from.", metavar="SOURCE...")],
    results: Annotated[list[Path] | None, flag(f"The store to copy into. Default: {RESULTS}.", "DIR")] = None,
    traceback: flags.Traceback = False,
) -> None:
    """Check the finished runs of other stores, and copy them in. No run is overwritten."""
    from feddg_bench.store import merge as merging

    target, *others = results or [RESULTS]
    if others:
        raise InputError("Merging takes one --results, the store to copy into. Sources stand without a flag.")
    counts, problems = Counter[str](), 0
    for run in merging.merge(sources, target):
        counts[run.verdict] += 1
        problems += len(run.problems)
        if run.detail:
            print(f"{run.source.path}: {run.detail}")
        for problem in run.problems:
            print(f"Left out: {problem}")
    meanings = {
        "in both": "already there",
        "different": "already there with another result, which was kept",
        "unfinished": "unfinished, and not copied",
        "in use": "in use, and not copied: repeat this later",
        "unreadable": "unreadable, and not copied",
    }
    print(f"Copied {counts['copied']} run(s) into {target}.")
    for verdict in filter(counts.get, meanings):
        print(f"{counts[verdict]} {meanings[verdict]}.")
    if problems or counts["in use"]:
        raise typer.Exit(1)


@app.command()
def prune(
    results: flags.Stores = None,
    keep_models: Annotated[
        str, flag("The models that finished runs keep: all, selected or none.", "WHICH")
    ] = "selected",
    yes: Annotated[bool, flag("Remove the files. Without this they are only listed.", None, "--yes")] = False,
    traceback: flags.Traceback = False,
) -> None:
    """List, or remove, spare models and what kills have left. Every score stays."""
    from feddg_bench.reporting.tables.table import size_text
    from feddg_bench.store import prune as pruning

    if (keep := keep_models.strip().lower()) not in KEEP_MODELS:
        raise unknown("value of --keep-models:", keep_models, KEEP_MODELS)
    counts, freed = Counter[str](), 0
    for store in _each(results):
        for spare in pruning.prune(store, keep, yes):
            print(f"{size_text(spare.size):>10}  {spare.kind:<17}  {spare.path}")
            counts[spare.kind] += 1
            freed += spare.size
    tally = f"{size_text(freed)}: " + ", ".join(f"{count} {kind}(s)" for kind, count in counts.items())
    if not counts:
        print("Nothing to remove.")
    else:
        print(f"Removed {tally}." if yes else f"Would remove {tally}. Add --yes to do it.")


@app.command()
def verify(results: flags.Stores = None, traceback: flags.Traceback = False) -> None:
    """Check every checksum, models included, and say how to make good what is damaged."""
    from feddg_bench.store import verify as verifying

    sound = True
    for store in _each(results):
        found = verifying.verify(store)
        for problem in found.problems:
            print(problem)
        print(
            f"{store}: checked {found.records} record(s), {found.models} model(s) and {found.checkpoints}"
            f" checkpoint(s), and found {len(found.problems) or 'no'} problem(s)."
        )
        if found.absent_models:
            print(f"{found.absent_models} model(s) were not kept. Their scores stand.")
        if found.live:
            print(f"{found.live} checkpoint(s) are being written, and were not checked.")
        sound &= not found.problems
    if not sound:
        raise typer.Exit(1)
