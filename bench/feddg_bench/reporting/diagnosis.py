"""The tables and plots of `bench diagnose`."""

from collections.abc import Mapping, Sequence

from feddg_bench.errors import InputError
from feddg_bench.reporting.plots.bound import terms_plot, variance_plot
from feddg_bench.reporting.plots.figure import Plot
from feddg_bench.reporting.tables.bound import terms_table, variance_table
from feddg_bench.reporting.tables.table import Table
from feddg_bench.results.bound import Measured, gap_variances, mean_terms
from feddg_bench.results.results import Results


def finished_trainings(results: Results) -> list[Results]:
    """Each table's federated rows that have a finished run, without their stages."""
    tables = (table.trainings for table in results.tables)
    found = [table.only(rows) for table in tables if (rows := list(filter(table.summaries, table.federated)))]
    if not found:
        raise InputError("None of the chosen runs is federated and has finished.")
    return found


def diagnosis(
    trainings: Sequence[Results],
    measured: Mapping[tuple[str, str], list[Measured]],
    vc_dim: int | None,
    delta: float,
) -> tuple[list[Table], list[Plot]]:
    """Lay out the measured terms, which go by their runs' ids and targets."""
    tables, plots = [], []
    for table in trainings:
        means = {row: mean_terms(table, row, measured, vc_dim, delta) for row in table.rows}
        variances = {row: gap_variances(table, row) for row in table.rows}
        tables += [terms_table(table, means, vc_dim, delta), variance_table(table, variances)]
        plots += [terms_plot(table, row, means[row], number) for number, row in enumerate(table.rows, 1)]
        if any(map(len, variances.values())):
            plots.append(variance_plot(table, variances))
    return tables, plots
