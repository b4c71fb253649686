"""The report of a suite whose layout is a leaderboard."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from feddg_bench.config.study import MARGIN
from feddg_bench.errors import InputError
from feddg_bench.reporting.report import Report
from feddg_bench.reporting.suites.board import Board
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.reporting.tables.leaderboard import further_gains_table, leaderboard_table
from feddg_bench.reporting.tables.table import Table
from feddg_bench.reporting.tables.tuning import chosen_table
from feddg_bench.results.frames import GAIN_COLUMNS, gain_values
from feddg_bench.system.files import file_stem

if TYPE_CHECKING:
    from feddg_bench.reporting.plots.figure import Picture, Plot


class Leaderboard(Report):
    """Has only the gains that its suite counts, so that no other table can give a row another verdict."""

    def __post_init__(self) -> None:
        if self.per_class or self.partial:
            raise InputError("A leaderboard has no room for --per-class, --partial or --until-round.")
        super().__post_init__()

    @cached_property
    def board(self) -> Board:
        (suite,) = self.suites
        return Board(suite, self.results, self.baseline, self.margin or suite.margin or MARGIN)

    def gains_frame(self) -> pd.DataFrame:
        return self._gains_frame()

    def _gains_frame(self) -> pd.DataFrame:
        datasets = "+".join(dict.fromkeys(track.results.data.name for track in self.board.tracks))
        lines = [gain_values(gain) | {"dataset": datasets} for gain in self.board.shown_gains]
        return pd.DataFrame(lines, columns=list(GAIN_COLUMNS), dtype=object)

    def tables(self, brief: bool = False) -> list[Table]:
        chosen = (
            replace(
                table := chosen_table(track.results),
                name=f"{self.board.suite.name}-chosen-{track.results.data_name}-{file_stem(track.backbone)}",
                caption=f"{table.caption} The backbone is {track.backbone}.",
                heading=f"Chosen settings on {track.results.data.title} with {track.backbone}",
            )
            for track in self.board.tracks
            if track.results.trial_count and not brief
        )
        return [*self._suite_tables(), *chosen]

    def _suite_tables(self, brief: bool = False, with_scores: bool = True) -> list[Table]:
        return list(filter(None, [leaderboard_table(self.board), further_gains_table(self.board)]))

    def plots(self) -> "list[Plot]":
        from feddg_bench.reporting.plots.leaderboard import leaderboard_plot

        return [leaderboard_plot(self.board)] if self.board.shown_gains else []

    def _page(self, tables: Sequence[Table], plots: "Sequence[tuple[Plot, Picture]]") -> str:
        from feddg_bench.reporting.page import as_page

        return as_page(tables, plots)


def report_kind(suites: Sequence[Suite]) -> type[Report]:
    return Leaderboard if any(suite.is_leaderboard for suite in suites) else Report
