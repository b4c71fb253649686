"""The report as one HTML file that needs no network and no server. Its curves are drawn by uPlot."""

import base64
import textwrap
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from feddg_bench.reporting import captions
from feddg_bench.reporting.page.curves import MOST_CLIENTS, curve_sets
from feddg_bench.reporting.page.runs import anchor, row_details
from feddg_bench.reporting.sharing import shareable_command
from feddg_bench.reporting.tables.latex import as_latex
from feddg_bench.reporting.tables.table import Table
from feddg_bench.results.results import Results

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Picture, Plot

MOST_IMAGE_BYTES = 2_500_000
"""Plots beyond this are named, and not embedded."""


def heading(table: Table) -> str:
    return table.heading or textwrap.shorten(table.caption.partition(". ")[0], 70, placeholder=" …")


def as_page(
    tables: Sequence[Table],
    plots: "Sequence[tuple[Plot, Picture]]",
    results: Sequence[Results] = (),
    of_suites: Sequence[tuple[str, Results]] = (),
) -> str:
    """Make the page. `of_suites` names results whose rows have a suite's titles, and whose curves lead."""
    named = [(captions.short_name(table), table) for table in results]
    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shareable"] = shareable_command
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    fitting = sum(size <= MOST_IMAGE_BYTES for size in accumulate(len(picture.png) for _, picture in plots))
    return environment.get_template("page.html").render(
        leading=[table for table in tables if table.leading] or tables,
        others=[table for table in tables if not table.leading] if any(t.leading for t in tables) else [],
        plots=plots[:fitting],
        unshown=[plot for plot, _ in plots[fitting:]],
        curves=curve_sets([*of_suites, *named]),
        details=row_details(named),
        headings={table.name: heading(table) for table in tables},
        data_sets=list({table.data.title: table.data for table in results}.values()),
        most_clients=MOST_CLIENTS,
        anchor=anchor,
        as_latex=as_latex,
        base64=lambda content: base64.b64encode(content).decode(),
        asset=lambda name: (folder / name).read_text("utf-8"),
    )
