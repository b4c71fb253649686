"""`bench data check` and `bench data download`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from feddg_bench.cli import flags
from feddg_bench.cli.flags import flag, with_flags
from feddg_bench.config.study import REPORTS, Study
from feddg_bench.errors import InputError

app = typer.Typer(help="Check or download a data set.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
@with_flags(
    "data", "cache", "targets", "sources", "val_domains", "split", "classes", "columns", "config", "settings"
)
def check(
    name: Annotated[str | None, typer.Argument(help="The same as --dataset.", metavar="[NAME|PATH]")] = None,
    dataset: Annotated[
        str | None, flag("A named set, a folder, a manifest, or Parquet files.", "NAME|PATH")
    ] = None,
    out: Annotated[Path, flag("Where the contact sheet and the clients' plot are written.", "DIR")] = REPORTS,
    seed: Annotated[int, flag("The seed whose partition is drawn, for the first target.", "N")] = 0,
    traceback: flags.Traceback = False,
    **options: Any,
) -> None:
    """Count a data set's images, look for faults, draw who holds what, and refuse what `bench run` would."""
    from feddg_bench.data.check import holdings, inspect_data, require_trainable
    from feddg_bench.reporting.tables.data import data_table, holdings_title
    from feddg_bench.reporting.tables.render import as_text
    from feddg_bench.system.outputs import write_outputs

    if name and dataset and name != dataset:
        raise InputError(f"Name one data set, not both '{name}' and '{dataset}'.")
    found = inspect_data(Study.checked(datasets=[name or dataset or "digits"], seeds=seed, **options), out)
    print(
        as_text(data_table(found.dataset)), f"Contact sheet: {found.picture('contact-sheet.png')}", sep="\n"
    )
    lines = holdings(found, require_trainable(found), seed)
    from feddg_bench.reporting.plots.holdings import holdings_plot

    title = holdings_title(found.dataset.spec, found.settings, found.targets, lines, seed)
    plot = holdings_plot(lines, title)
    picture = plot.picture()
    contents = {"png": picture.png, "pdf": picture.pdf, "csv": plot.csv.encode()}
    write_outputs(out, {found.picture(f"clients.{end}").name: content for end, content in contents.items()})
    print(title, f"Who holds what: {found.picture('clients.png')}", sep="\n")


@app.command()
def download(
    name: Annotated[str, typer.Argument(help="pacs, officehome or office31.")],
    data: Annotated[
        Path | None, flag("The folder to put it in. Default: $FEDDG_BENCH_DATA, else ./data.", "DIR")
    ] = None,
    traceback: flags.Traceback = False,
) -> None:
    """Fetch a data set at a pinned revision, and verify it."""
    from feddg_bench.data.download import download_set

    print(download_set(name, data))
