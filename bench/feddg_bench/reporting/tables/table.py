"""The one table model that every format is made from."""

from dataclasses import dataclass, field

from feddg_bench.reporting.sharing import shareable_command
from feddg_bench.results.rows import Row

TICK = "✓"


class Hint(str):
    """A note for a table's author and not her readers, such as a flag to try. LaTeX has it as a comment."""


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
    """l, c or r for each column, or p for text that wraps."""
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
    environment: str | None = None
    """None is `table`, or `table*` if it is too wide for a column."""
    related: list[str] = field(default_factory=list)
    """The names of the tables that the page links it to."""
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


def size_text(count: float) -> str:
    """Write a number of bytes in decimal units."""
    unit, name = next(
        (pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0]), (1, "B")
    )
    return f"{count / unit:.{2 if unit > 1 else 0}f} {name}"
