"""How large a table's type will be in a CVPR paper, worked out without running LaTeX."""

from dataclasses import replace

from feddg_bench.reporting.tables.table import Table

SMALLEST = 7
"""In points. Smaller type is hard to read in print."""
TIGHT_PADDING = 3
"""On each side of a tight table's cells, where LaTeX has 6."""
_SMALL, _SMALLEST_IN_A_COLUMN = 9, 8
_LINE_WIDTHS = {"table": 237.1, "table*": 496.9, "tabular": 496.9}
# In ems of Times. Capitals and other letters get the mean of their kind.
_EMS = {
    **dict.fromkeys(" .,", 0.25),
    **dict.fromkeys("ijlt:/", 0.28),
    **dict.fromkeys("()[]-frI", 0.33),
    **dict.fromkeys("±−m", 0.8),
    **dict.fromkeys("+=", 0.56),
}
_CITATION = " [00]"


def _points(text: str) -> float:
    return _SMALL * sum(_EMS.get(c, 0.67 if c.isupper() else 0.46 if c.islower() else 0.5) for c in text)


def tightened(table: Table, text: str) -> str:
    """A tight table has no spaces around ±."""
    return text.replace(" ± ", "±") if table.tight else text


def natural_width(table: Table) -> float:
    """A table's width in points, before it shrinks. Text that wraps fills a page."""
    if "p" in table.align:
        return _LINE_WIDTHS["table*"]
    lines = [
        [tightened(table, c.text) + _CITATION * ("\\cite" in (c.latex or "")) for c in row]
        for row in table.rows
    ]
    gap = 2 * (TIGHT_PADDING if table.tight else 6)
    widths = [max(map(_points, column)) + gap for column in zip(table.header, *lines, strict=True)]
    total, first = 0.0, 0
    for text, count in table.spanners or [("", len(widths))]:
        total += max(sum(widths[first : first + count]), _points(text) + gap)
        first += count
    return total


def fitted(table: Table) -> Table:
    """Choose a table's environment if it has none, and set its columns closer if it would still shrink."""
    tight = replace(table, tight=True)
    fits_a_column = printed_size(replace(tight, environment="table")) >= _SMALLEST_IN_A_COLUMN
    environment = table.environment or ("table" if fits_a_column else "table*")
    is_too_wide = environment != "tabular" and natural_width(table) > _LINE_WIDTHS[environment]
    return replace(tight if is_too_wide else table, environment=environment)


def printed_size(table: Table) -> float:
    """The size of a table's type in points, once it has shrunk to the width of its environment."""
    width = _LINE_WIDTHS[table.environment or "table"]
    return _SMALL * min(1, width / natural_width(table))
