"""Cells that would become a domain, a class or a client, though they hold no value."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feddg_bench import InputError
from feddg_bench.data.readers.manifest import parse_manifest
from feddg_bench.data.sources import list_images

IWILDCAM = {"filename": "1.jpg", "y": "3", "location_remapped": "7", "split": "train"}
CAMELYON = dict.fromkeys(("patient", "node", "x_coord", "y_coord", "tumor", "center", "split"), "0")
MANIFEST = {"path": "1.jpg", "domain": "north", "label": "cat", "split": "train", "client": "ann"}


def table(row, **changes):
    rows = [row.keys(), row.values(), (row | changes).values()]
    Path("metadata.csv").write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    return Path("metadata.csv")


def listed(file):
    return list_images(str(file), None, Path("cache")).items


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#N/A", "#NV", "#ЗНАЧ!", "#####", "Err:502"])
@pytest.mark.parametrize(
    ("row", "column"),
    [
        (IWILDCAM, "location_remapped"),
        (IWILDCAM, "y"),
        (CAMELYON, "center"),
        (MANIFEST, "domain"),
        (MANIFEST, "label"),
        (MANIFEST, "client"),
    ],
)
def test_a_spreadsheets_error_is_refused_with_its_line(row, column, error):
    with pytest.raises(InputError) as refusal:
        listed(table(row, **{column: error}))
    assert f"line 3: the {column} is a spreadsheet's error, {error}." in str(refusal.value)


def test_names_may_start_like_an_error():
    rows = parse_manifest(table(MANIFEST, domain="#2", label="#ff0000")).rows
    assert (rows[1].domain, rows[1].label) == ("#2", "#ff0000")


@pytest.mark.parametrize("slip", ["north.", "north”", "\uff4eorth"])
def test_a_slip_makes_no_second_domain(slip):
    with pytest.raises(InputError, match="line 3: the domain .* differs from north only by a stray"):
        parse_manifest(table(MANIFEST, domain=slip))


def test_wilds_numbers_its_domains_and_classes():
    with pytest.raises(InputError, match="line 3: the location_remapped must be a whole number, and is 'NA'"):
        listed(table(IWILDCAM, location_remapped="NA"))
    items = listed(table(IWILDCAM, filename="2.jpg", y="03", location_remapped="0008"))
    assert [(item.domain, item.label) for item in items] == [("camera_007", "3"), ("camera_008", "3")]


def test_a_label_that_is_a_mask_is_refused():
    with pytest.raises(InputError, match="line 3: the label is an image.*Only classification"):
        listed(table(MANIFEST, label="masks/1.png"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"domain": ["north", "#REF!"]}, "row 2: the domain is a spreadsheet's error"),
        ({"label": [1.0, float("nan")]}, "row 2: the label is empty"),
        ({"label": ["cat", None]}, "row 2: the label is empty"),
        ({"label": [[1], [1, 2]]}, "row 1: the label is not one name or number"),
        ({"label": [{"bytes": b"mask"}] * 2}, "row 1: .*Only classification"),
    ],
)
def test_a_parquet_cell_without_one_value_is_refused(cells, message):
    columns = {"image": [b"1", b"2"], "domain": ["north", "south"], "label": ["cat", "dog"]}
    pq.write_table(pa.table(columns | cells), "set.parquet")
    with pytest.raises(InputError, match=message):
        listed("set.parquet")
