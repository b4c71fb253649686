"""The one table model that every format is made from."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from feddg_bench.analysis.results import Row
from feddg_bench.analysis.statistics import sample_sd
from feddg_bench.reporting.sharing import shareable_command

TICK = "✓"


@dataclass
class Cell:
    text: str
    value: float | None = None
    """Set if the cell may compete for bold."""
    bold: bool = False
    typed: str | None = None
    """A recipe as it is typed, which plain text shows in place of its title."""
    underline: bool = False
    latex: str | None = None
    """Stands in LaTeX for the text, as it is."""
    row: Row | None = None
    """The row whose runs it leads to on the page."""


@dataclass
class Table:
    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    align: str
    """l, c or r for each column."""
    spanners: list[tuple[str, int]] = field(default_factory=list)
    """A header above the header: each text with its number of columns."""
    rules: set[int] = field(default_factory=set)
    """The rows that have a line above them."""
    notes: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """They fill the table's gaps."""
    heading: str = ""
    """Its short name on the page."""
    leading: bool = False
    """Whether the page opens with it."""
    environment: str = "table"
    label: str | None = None
    caption_latex: str | None = None
    drawn_rules: bool = False
    """Whether LaTeX draws its rules as lines, and not as gaps."""
    tight: bool = False
    """Whether LaTeX sets its columns closer than usual."""

    @property
    def shared_commands(self) -> list[str]:
        """Its commands for files and pages. Only the terminal gets the local paths."""
        return list(map(shareable_command, self.commands))


def cells(*texts: object) -> list[Cell]:
    return [Cell(str(text)) for text in texts]


def summary(values: Collection[float], expected: int, absent: str = "missing") -> Cell:
    """Mean ± sample SD. A cell that lacks some of its seeds says so, and can't be the best."""
    if not values:
        return Cell(absent)
    mean, spread = statistics.fmean(values), sample_sd(list(values))
    text = f"{mean:.2f}" + ("" if spread is None else f" ± {spread:.2f}")
    return (
        Cell(text, round(mean, 2)) if len(values) == expected else Cell(f"{text} ({len(values)}/{expected})")
    )


def embolden(rivals: Sequence[Cell]) -> None:
    """Make the best of two or more cells bold."""
    values = [cell.value for cell in rivals if cell.value is not None]
    for cell in rivals:
        cell.bold = len(values) > 1 and cell.value == max(values)


def size_text(count: float) -> str:
    """Write a number of bytes in decimal units."""
    unit, name = next(
        (pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0]), (1, "B")
    )
    return f"{count / unit:.{2 if unit > 1 else 0}f} {name}"
