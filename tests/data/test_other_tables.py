"""Tables that were made for other tools."""

from pathlib import Path

import pytest

import feddg_bench
from feddg_bench import InputError
from feddg_bench.data.class_words import class_words
from helpers import draw_tree, flags

COLUMNS = "--columns=path=Image ID,label=target,domain=center,split=fold"


@pytest.fixture
def table():
    rows = ["Image ID,label,target,center,fold,fold2,doctor"]
    Path("images").mkdir()
    for number, file in enumerate(sorted(draw_tree(Path("tree"), {"a": 12, "d": 12}).glob("*/*/*"))):
        file.rename(f"images/ISIC_{number}.1{file.suffix}")
        fold = "val" if number % 4 == 3 else "train"
        rows.append(f"ISIC_{number}.1,x,{file.parent.name},{file.parts[1]},{fold},{fold}_0,dr{number % 2}")
    Path("split.csv").write_text("\n".join(rows))
    return "data", "check", "split.csv", "--data=images"


def test_named_columns_and_ids_without_extensions(table, bench):
    result = bench(*table, COLUMNS, "--columns=client=doctor")
    assert "24 images, 2 domains, 3 classes" in result.out
    assert "'label' is not used" in result.out and "'fold2' looks like a split" in result.out
    assert "doctor" not in result.out


def test_the_study_remembers_them(table, bench, no_plots):
    bench("run", "--methods=fedavg", *flags("split.csv"), table[-1], COLUMNS, "--targets=d", "--seeds=0")
    assert "fedavg" in bench("diagnose").out
    columns = {"path": "image_id", "label": "target", "domain": "center", "split": "fold"}
    options = {"data": "images", "preset": "demo", "seeds": [0], "until_round": 1, "jobs": 1, "targets": "d"}
    assert len(feddg_bench.run("fedavg", dataset="split.csv", columns=columns, **options)) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "It starts with 'Image ID,label,target"),
        ([], "--columns path=NAME"),
        ([COLUMNS.replace("=fold", "=fould")], "Did you mean 'fold'"),
        ([COLUMNS, "--columns=lable=x"], "Did you mean 'label'"),
        ([COLUMNS, "--columns=label=center"], "names the label twice"),
        ([COLUMNS.replace("target", "center")], "two of the roles"),
        (["--columns=path"], "KEY=VALUE"),
    ],
)
def test_a_refusal_shows_the_way_on(table, bench, words, message):
    assert message in bench(*table, *words, expect=2).err


def test_an_id_that_fits_two_images_is_refused(table, bench):
    (file,) = Path("images").glob("ISIC_3.1.*")
    Path("images/ISIC_3.1.webp").write_bytes(file.read_bytes())
    assert "line 5: 'ISIC_3.1' could be any of" in bench(*table, COLUMNS, expect=2).err


def test_columns_are_not_ignored_for_a_folder(bench, tiny):
    assert "is none" in bench("data", "check", tiny, COLUMNS, expect=2).err


def test_a_folder_without_images_is_refused_with_its_files(bench):
    Path("set").mkdir()
    Path("set/svhn.mat").write_bytes(b"MATLAB")
    message = bench("data", "check", "set", expect=2).err
    assert "It holds svhn.mat" in message and "convert arrays" in message


@pytest.mark.parametrize(
    "text",
    [
        "y,category_id,name\n0,0,empty\n1,4,lutra_lutra\n99999,7,unused\n",
        "Name;count;Y\r\nempty;0;0.0\r\nlutra lutra;0;1.0\r\n",
    ],
)
def test_class_names_are_read_by_their_columns(text):
    Path("names.csv").write_text(text)
    assert class_words(["0", "1"], Path("names.csv")) == ["empty", "lutra lutra"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y,old,name\n0,1,cat\n1,0,dog\n", "y, old could each be the class"),
        ("y,old,name\n0,5,cat\n7,6,dog\n", "none of the columns"),
        ("y,latin,english\n0,felis,cat\n1,canis,dog\n", "Call the column of the classes' words `name`"),
    ],
)
def test_a_table_of_names_that_could_be_misread_is_refused(text, message):
    Path("names.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        class_words(["0", "1"], Path("names.csv"))
