"""What a run's own folder remembers of the commands that asked for it."""

from pathlib import Path
from typing import ClassVar

from feddg_bench.config.study import WHILE_LEADING, Study
from feddg_bench.store.documents import Frozen
from feddg_bench.store.identity import PartSpec, RunSpec

_FEWEST_MODELS_FIRST = ("none", WHILE_LEADING, "selected", "all")


class Claim(Frozen):
    """A training that was asked for. Unlike a record, it holds local paths."""

    FORMAT: ClassVar[int] = 3

    spec: RunSpec
    stages: list[PartSpec]
    study: Study
    """The study of its row, which says where the data and the plugins are."""
    keep_models: str
    files: dict[str, Path] = {}
    """The files that settings name, by the content names that stand for them in `spec` and `stages`."""
    command: str = ""
    """Names the lock of the latest command that asked for it."""

    def keeping(self, models: str) -> "Claim":
        """The same claim, with at least these models kept."""
        more = max(self.keep_models, models, key=_FEWEST_MODELS_FIRST.index)
        return self.model_copy(update={"keep_models": more})

    def after(self, earlier: "Claim") -> "Claim":
        """Add the stages of an earlier claim, with the plugins and files that they need."""
        own = {stage.id for stage in self.stages}
        stages = [stage for stage in earlier.stages if stage.id not in own]
        needed = earlier.study.plugins if any(stage.code for stage in stages) else []
        study = self.study.replace(plugins=list(dict.fromkeys([*self.study.plugins, *needed])))
        return self.model_copy(
            update={"stages": stages + self.stages, "study": study, "files": earlier.files | self.files}
        )
