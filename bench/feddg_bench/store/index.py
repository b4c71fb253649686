"""Listing a store's runs, with an index that spares a large store most of the parsing.

The index is only a cache. A folder whose files have changed is read again, and no score is taken from
the index before the files behind it have been read and found unchanged.
"""

import contextlib
import logging
import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from feddg_bench.errors import InputError
from feddg_bench.store import documents
from feddg_bench.store.documents import Damaged, Frozen
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.records import Copies, Cost, Environment, KeptModel, Record, Scored, StageRecord
from feddg_bench.store.runs import RunFolder, run_ids
from feddg_bench.system.files import json_digest

log = logging.getLogger(__name__)
AnyScored = TypeVar("AnyScored", bound=Scored)

INDEX_FILE = "index.json"
FEWEST_INDEXED = 500
"""A store with fewer runs is read in a moment, and gets no index."""


class Summary(Frozen):
    """A finished training without its history and counts, and its stages' results by their ids."""

    selected: KeptModel
    last: KeptModel
    exported: bool
    cost: Cost
    environments: list[Environment]
    logged_names: list[str]
    stages: dict[str, StageRecord]
    by_val_domain: KeptModel | None = None
    copies: Copies | None = None
    trained_parameters: int | None = None


class Template(Frozen):
    """What the runs of one recipe share. The spec's target and seed stand for any."""

    spec: RunSpec
    stages: list[PartSpec]


class _Line(NamedTuple):
    """One run in the index."""

    stamp: str
    checksum: int
    template: int
    target: str
    seed: int
    summary: str | None
    """As JSON, which is parsed only for the runs that a report uses."""


class _Index(BaseModel):
    layout: str
    """Hashes the fields of what it holds, so that another release never takes it for its own."""
    templates: list[Template] = []
    runs: dict[str, _Line] = {}


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A training that is finished or was asked for. Its folder need not exist."""

    store: Path
    id: str
    line: _Line | None = None
    just_read: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.store, self.id)

    @cached_property
    def summary(self) -> Summary | None:
        """Its results, or None if it is unfinished or its record is damaged."""
        if self.line and (self.just_read or self.line.checksum == _checksum(f"{self.store}/{self.id}")):
            return Summary.model_validate_json(self.line.summary) if self.line.summary else None
        record, stages, _ = _read_results(self.folder)
        return _summarise(record, stages) if record else None


class ListedRun(NamedTuple):
    run: StoredRun
    template: Template
    target: str
    seed: int


def list_runs(results: Path) -> list[ListedRun]:
    """List a store's runs, and bring its index up to date if it can be written."""
    ids, index = run_ids(results), _read_index(results)
    places = {template.model_dump_json(): place for place, template in enumerate(index.templates)}
    runs = []
    lines: dict[str, _Line] = {}
    for run in ids:
        stamp, line, sound = _stamp(f"{results}/{run}"), index.runs.get(run), True
        if changed := line is None or line.stamp != stamp:
            line, sound = _read_line(RunFolder(results, run), stamp, index.templates, places)
        if line:
            stored = StoredRun(results, run, line, changed)
            runs.append(ListedRun(stored, index.templates[line.template], line.target, line.seed))
            # A damaged run stays out, so that every report names it.
            lines |= {run: line} if sound else {}
    if len(lines) >= FEWEST_INDEXED and lines != index.runs:
        with contextlib.suppress(OSError):
            if documents.is_ours_or_absent(results / INDEX_FILE):
                documents.write(results / INDEX_FILE, index.model_copy(update={"runs": lines}))
    return runs


def _read_index(results: Path) -> _Index:
    """Read the index, and take one that is damaged or of another layout for empty."""
    layout = json_digest([model.model_json_schema() for model in (Template, Summary)])
    with contextlib.suppress(InputError, OSError):
        if (index := documents.read(results / INDEX_FILE, _Index)) and index.layout == layout:
            return index
    return _Index(layout=layout)


def _json_files(folder: Path | str) -> list[os.DirEntry[str]]:
    """List a run's documents. Loops over a store pass text, as making a `Path` is the slower part."""
    try:
        with os.scandir(folder) as entries:
            return sorted((each for each in entries if each.name.endswith(".json")), key=lambda e: e.name)
    except FileNotFoundError:
        return []


def _stamp(folder: str) -> str:
    """Describe a folder's files without reading them. No program can set a file's ctime back."""
    stamp = ""
    for file in _json_files(folder):
        with contextlib.suppress(FileNotFoundError):
            stat = file.stat()
            stamp += f"{file.name}:{stat.st_size}:{stat.st_ino}:{stat.st_ctime_ns} "
    return stamp


def _checksum(folder: Path | str) -> int:
    """The CRC-32 of the files that hold a run's results."""
    checksum = 0
    for file in _json_files(folder):
        if file.name.startswith(("record.", "stage-")):
            with contextlib.suppress(FileNotFoundError), open(file, "rb", buffering=0) as content:  # noqa: PTH123
                checksum = zlib.crc32(content.read(), checksum)
    return checksum


def _read_line(
    folder: RunFolder, stamp: str, templates: list[Template], places: dict[str, int]
) -> tuple[_Line | None, bool]:
    """Read a folder, adding its template if that is new. Also tell whether its files are sound."""
    checksum, claim = _checksum(folder.path), folder.claim()
    record, adapted, sound = _read_results(folder)
    if not (source := record or claim):
        return None, sound
    stages = {stage.id: stage for stage in [*(claim.stages if claim else []), *(a.stage for a in adapted)]}
    spec = source.spec
    template = Template(spec=spec.at(spec.data.domains[0], 0), stages=list(stages.values()))
    place = places.setdefault(template.model_dump_json(), len(templates))
    if place == len(templates):
        templates.append(template)
    summary = _summarise(record, adapted).model_dump_json() if record else None
    return _Line(stamp, checksum, place, spec.target, spec.seed, summary), sound


def _read_results(folder: RunFolder) -> tuple[Record | None, list[StageRecord], bool]:
    """Read a run's record and its stages' records, and tell whether none of them is damaged."""
    record, stages, damages = None, [], []
    try:
        record = folder.record()
    except Damaged as damage:
        damages.append(damage)
    for file in _json_files(folder.path):
        try:
            if record and file.name.startswith("stage-"):
                stages.append(folder.stage_record(Path(file), record))
        except Damaged as damage:
            damages.append(damage)
    for each in damages:
        log.warning(f"{each} It counts as missing.")
    return record, list(filter(None, stages)), not damages


def _summarise(record: Record, stages: list[StageRecord]) -> Summary:
    kept = {name: getattr(record, name) for name in Summary.model_fields if name != "stages"}
    kept |= {name: _without_counts(model) for name, model in kept.items() if isinstance(model, KeptModel)}
    return Summary(**kept, stages={adapted.stage.id: _without_counts(adapted) for adapted in stages})


def _without_counts(scored: AnyScored) -> AnyScored:
    return scored.model_copy(update={"counts": {}})
