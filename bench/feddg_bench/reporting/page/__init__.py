"""The report as one HTML file that needs no network and no server. Its curves are drawn by uPlot."""

import base64
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from feddg_bench.analysis.results import Group
from feddg_bench.analysis.traces import Traces
from feddg_bench.reporting import captions
from feddg_bench.reporting.page.curves import MOST_CLIENTS, curve_sets
from feddg_bench.reporting.page.runs import RowDetails, anchor, row_details
from feddg_bench.reporting.sharing import shareable_command
from feddg_bench.reporting.tables.latex import as_latex
from feddg_bench.reporting.tables.table import Table

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Plot

MOST_IMAGE_BYTES = 2_500_000
"""Plots beyond this are named, and not embedded."""


class Explored(NamedTuple):
    """The runs behind a page's tables."""

    groups: Sequence[Group]
    of_suites: Sequence[tuple[str, Group]]
    """Suites' names, with their rows under their own titles. Their curves come first."""
    traces: Traces

    def curves(self) -> list[dict[str, Any]]:
        named = [(f"{name}: {group.data.title}", group) for name, group in self.of_suites]
        named += [(captions.short_name(group), group) for group in self.groups]
        sets = curve_sets([group for _, group in named], self.traces)
        return [own | {"name": name} for (name, _), own in zip(named, sets, strict=True) if own["recipes"]]

    def details(self) -> list[tuple[str, list[RowDetails]]]:
        names = map(captions.short_name, self.groups)
        return list(zip(names, row_details(self.groups, self.traces), strict=True))


def as_page(tables: Sequence[Table], plots: "Sequence[Plot]", runs: Explored | None = None) -> str:
    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shareable"] = shareable_command
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    fitting = sum(size <= MOST_IMAGE_BYTES for size in accumulate(len(plot.png) for plot in plots))
    return environment.get_template("page.html").render(
        leading=[table for table in tables if table.leading] or tables,
        others=[table for table in tables if not table.leading] if any(t.leading for t in tables) else [],
        plots=plots[:fitting],
        unshown=plots[fitting:],
        curves=runs.curves() if runs else [],
        details=runs.details() if runs else [],
        most_clients=MOST_CLIENTS,
        anchor=anchor,
        as_latex=as_latex,
        base64=lambda content: base64.b64encode(content).decode(),
        asset=lambda name: (folder / name).read_text("utf-8"),
    )
