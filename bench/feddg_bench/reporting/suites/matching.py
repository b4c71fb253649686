"""Finding a suite's rows among stored runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from feddg_bench.config.recipe import parse
from feddg_bench.config.settings import CLIP, PER_ROW_SETTINGS, table_settings
from feddg_bench.config.values import as_text, is_content_name
from feddg_bench.data.names import key
from feddg_bench.errors import InputError
from feddg_bench.reporting.suites.suite import Suite
from feddg_bench.results.filters import ambiguity
from feddg_bench.results.rows import Row
from feddg_bench.results.typed import asked_settings, has_all, has_setting
from feddg_bench.system.files import json_digest

Candidate = TypeVar("Candidate")


class Matcher:
    """Matches a suite's lines, which it knows by their places, on one data set."""

    def __init__(self, suite: Suite, dataset: str) -> None:
        self._suite, self._dataset = suite, key(dataset)
        self._wanted = {place: suite.study_row(line) for place, line in suite.measured}

    def match(self, rows: Sequence[Row]) -> dict[int, Row]:
        """Choose the one protocol that the lines ran under, and then each line's row. A tie is refused."""
        by_protocol: dict[str, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            for place in self._places_of(row):
                by_protocol[self._protocol(row)][place].append(row)
        if not by_protocol:
            return {}
        fitting = self._nearest(
            list(by_protocol.values()),
            lambda each: (
                len(each) < len(self._wanted),
                min(len(self.departures(place, row)) for place in each for row in each[place]),
            ),
            lambda each: each[min(each)][0],
            self._dataset,
        )
        chosen = {p: self._best_row(p, fitting[p]) for p in fitting if not self._wanted[p].like}
        for place in fitting.keys() - chosen.keys():
            leaders = [row for at, row in chosen.items() if self._wanted[at] == self._wanted[place].like]
            if own := [row for row in fitting[place] if not row.like or any(map(row.is_like, leaders))]:
                chosen[place] = self._best_row(place, own)
        chosen = dict(sorted(chosen.items()))
        self._require_fair(chosen)
        return chosen

    def asked(self, place: int, row: Row) -> dict[str, Any]:
        """The settings that a line fixes, of those that a row with its parts has."""
        return self._asked(place, row) or {}

    def defaults(self, place: int, row: Row) -> dict[str, Any]:
        """The settings that a line has unless the command gives others."""
        defaults = self._wanted[place].defaults.get(row.spec.preset, {})
        fixed = {*self.asked(place, row), *row.searched}
        return {name: value for name, value in defaults.items() if name in row.settings and name not in fixed}

    def departures(self, place: int, row: Row) -> list[str]:
        """The suite's defaults that a row ran without."""
        return [
            name for name, value in self.defaults(place, row).items() if not has_setting(row, name, value)
        ]

    def extra_settings(self, place: int, row: Row) -> set[str]:
        """The settings that a row's label shows, and that the suite doesn't give it."""
        met = self.defaults(place, row).keys() - self.departures(place, row)
        return row.labelled - self.asked(place, row).keys() - met

    def _asked(self, place: int, row: Row) -> dict[str, Any] | None:
        wanted = self._wanted[place]
        return asked_settings(wanted.recipe_on(self._dataset), row, wanted.settings)

    def _places_of(self, row: Row) -> list[int]:
        """The lines that a row's settings fit, or else those that a plan says it was trained for."""
        fitting = [place for place in self._wanted if self._fits(place, row)]
        return fitting + [
            place
            for place, wanted in self._wanted.items()
            # Only a plan knows whose settings a row has taken.
            if (wanted.like or not fitting) and wanted.id_on(self._dataset) in row.asked_as
            if not self._has_other_files(place, row)
        ]

    def _fits(self, place: int, row: Row) -> bool:
        """Tell whether a row has all that a line asks for, and nothing that sets another line apart."""
        if row.like or self._wanted[place].like:
            return False
        if (asked := self._asked(place, row)) is None or not has_all(row, asked):
            return False
        own = {*asked, *self.defaults(place, row)}
        return not any(
            name not in own and has_setting(row, name, value) and not row.is_usual(name)
            for name, value in self._variations
        )

    def _has_other_files(self, place: int, row: Row) -> bool:
        """Tell whether a line names a file that is here, and is not the one that the row had."""
        files = {
            name: path
            for name, path in self.asked(place, row).items()
            if is_content_name(row.settings.get(name))
            and (is_content_name(path) or Path(str(path).removeprefix(CLIP)).expanduser().exists())
        }
        return not has_all(row, files)

    @cached_property
    def _variations(self) -> list[tuple[str, Any]]:
        """Each setting that some line gives itself, with its value."""
        lines = (line for _, line in self._suite.measured)
        return [
            each
            for line in lines
            for each in (*line.settings.items(), *_typed_settings(line.variant(self._dataset).recipe))
        ]

    @cached_property
    def _set_by_lines(self) -> set[str]:
        return {
            name
            for line in self._suite.rows
            for own in (line.settings, *line.presets.values())
            for name in own
        }

    def _protocol(self, row: Row) -> str:
        """Hash what a fair table holds equal, less the settings that the suite's lines set for themselves."""
        shared = {
            k: value for k, value in table_settings(row.spec.settings).items() if k not in self._set_by_lines
        }
        return json_digest([*row.spec.given, shared])

    def _best_row(self, place: int, rows: Sequence[Row]) -> Row:
        def distance(row: Row) -> tuple[int, ...]:
            file, space = row.tuning and row.tuning.space_file, self._suite.space
            free = self._set_by_lines & row.usual.keys() - {
                *self.asked(place, row),
                *self.defaults(place, row),
            }
            extra = self.extra_settings(place, row)
            return (
                (file and file.name) != (space and space.name),
                len(self.departures(place, row)) + sum(not row.is_usual(name) for name in free),
                sum("." in name for name in extra),
                len(extra),
            )

        return self._nearest(rows, distance, lambda row: row, self._wanted[place].recipe_on(self._dataset))

    def _nearest(
        self,
        candidates: Sequence[Candidate],
        distance: Callable[[Candidate], tuple[int, ...]],
        row_of: Callable[[Candidate], Row],
        subject: str,
    ) -> Candidate:
        distances = list(map(distance, candidates))
        best = [each for each, own in zip(candidates, distances, strict=True) if own == min(distances)]
        if len(best) > 1:
            problem = (
                f"Runs of {subject} in several versions or under several protocols fit {self._suite.name}."
            )
            raise ambiguity(problem, list(map(row_of, best)))
        return best[0]

    def _require_fair(self, chosen: dict[int, Row]) -> None:
        """Refuse rows that differ in something that the suite doesn't give them."""
        for name in [*PER_ROW_SETTINGS, *sorted(name for name in self._set_by_lines if "." not in name)]:
            by_default: dict[str, dict[str, Row]] = defaultdict(dict)
            for place, row in chosen.items():
                has_own_default = name in row.spec.method.defaults and row.is_usual(name)
                if (
                    name not in (*self.asked(place, row), *row.searched, "track_target")
                    and not has_own_default
                    and not self._wanted[place].like
                ):
                    by_default[repr(self.defaults(place, row).get(name, "none"))][
                        as_text(row.settings[name])
                    ] = row
            for by_value in by_default.values():
                if len(by_value) > 1:
                    problem = (
                        f"The rows of {self._suite.name} ran at several values of {name} on {self._dataset}."
                    )
                    raise InputError(
                        f"{ambiguity(problem, list(by_value.values()))}\nOr give it in the suite."
                    )
        for places in self._suite.places:
            pair = [chosen[place] for place in places if place in chosen]
            if len({row.family for row in pair}) > 1:
                raise InputError(
                    f"{pair[0].label} and {pair[1].label} differ in more than their weighting, so they are no"
                    " pair. Train both with the same code and settings, or choose runs with --where."
                )


def _typed_settings(recipe: str) -> Iterator[tuple[str, Any]]:
    for part, settings in parse(recipe).items():
        for name, value in settings.items():
            yield f"{part}.{name}", value
            if name in PER_ROW_SETTINGS:
                yield name, value
