"""`--log tensorboard`."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path

from feddg_bench.hooks.observer import Observer, RunInfo
from feddg_bench.system.files import file_stem


class TensorBoard(Observer):
    """Writes a run's curves and settings to a folder of its own under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def run_started(self, run: RunInfo, round: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = self._root / file_stem(run.recipe) / f"{file_stem(run.target)}-seed{run.seed}-{run.id}"
        # A resumed run writes its log anew from its history, so no round is repeated or skipped.
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0)
        described = {"recipe": run.recipe, "dataset": run.dataset, "target": run.target, "seed": run.seed}
        # Indented, it is a block of code to TensorBoard's Markdown.
        self._writer.add_text(
            "settings", textwrap.indent(json.dumps(described | dict(run.settings), indent=1), "    "), 0
        )
        for r, numbers in enumerate(run.earlier_rounds):
            self.round_finished(run, r, numbers)

    def round_finished(self, run: RunInfo, round: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, round)
        self._writer.flush()

    def run_stopped(self, run: RunInfo) -> None:
        self._writer.close()
