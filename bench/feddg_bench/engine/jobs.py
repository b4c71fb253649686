"""What a worker is handed, and what it answers."""

from pathlib import Path
from typing import Literal

from feddg_bench.data.cached import DataFiles, FeatureFiles
from feddg_bench.store.documents import Frozen
from feddg_bench.store.identity import PartSpec, RunSpec
from feddg_bench.store.runs import RunFolder


class Job(Frozen):
    """One training and its stages, with all that a worker needs to run them."""

    spec: RunSpec
    stages: list[PartSpec]
    part_files: dict[str, Path]
    """The files that parts' settings name, by the digest that stands for them in `spec`."""
    plugins: list[Path]
    data: DataFiles
    backbone_weights: Path | None
    results: Path
    device: str
    threads: int
    compile: bool
    traceback: bool
    until_round: int | None = None
    """Set only if that is before the run's end."""
    keep_models: str = "all"
    is_trial: bool = False
    """A trial may lose, so observers are not told its target scores."""
    log: list[str] = []
    features: FeatureFiles | None = None
    """Set if it trains on cached features."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.results, self.spec.id)

    @property
    def feature_bytes(self) -> int:
        views, images = 1 + self.spec.settings.views, self.spec.data.images
        return 4 * views * images * self.features.width if self.features else 0

    def is_done(self) -> bool:
        """Whether the store holds all that this job asks for."""
        if self.until_round and self.folder.rounds_done() >= self.until_round:
            return True
        return self.folder.is_done(self.stages)


class Outcome(Frozen):
    """How one attempt at a job ended."""

    run: str
    state: Literal["done", "failed", "busy"]
    """`busy` means that another process holds the run, or the auxiliary network that it needs."""
    reason: str = ""
    diverged: bool = False
    retry: bool = True
    """Whether a failure may be the worker's fault, so that another could succeed."""
    lock: Path | None = None
    """What a busy job has to wait for."""
    seconds: float = 0.0
