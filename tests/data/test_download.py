import io
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm

from feddg_bench import InputError
from feddg_bench.data.catalog import KNOWN
from feddg_bench.hooks.tensors import to_bytes
from feddg_bench.system.files import file_digest, json_digest
from helpers import ROOT, draw_tree, identity, load
from hub import parquet_of, serving, serving_archive

DOMAINS = ("Art", "Clipart", "Product", "Real World")
CARD = (
    b"---\ndataset_info:\n  features:\n  - {name: label, dtype: {class_label: {names: [Bed, TV,"
    b" Table]}}}\n---\n"
)


@pytest.fixture
def hub():
    files = sorted(
        draw_tree(Path("original"), dict.fromkeys(DOMAINS, 18), ("Bed", "TV", "Table")).glob("*/*/*")
    )
    with serving("officehome", [parquet_of(files[i::3], names=False) for i in range(3)], card=CARD) as server:
        yield server


def test_a_download_equals_the_original_and_shows_its_terms(hub, bench):
    result = bench("data", "download", "officehome")
    assert "non-commercial" in result.err and "Venkateswara" in result.err
    assert identity(load("officehome")) == identity(load("officehome", Path("original")))
    hub.requests.clear()
    assert "already" in bench("data", "download", "officehome").out and not hub.requests
    assert [path.name for path in Path("data").iterdir() if path.is_dir()] == ["OfficeHome"]


def test_a_bad_source_leaves_nothing_that_looks_usable(hub, bench):
    for hub.fault, cause in (("forbidden", "status 403"), ("page", "checksum"), ("half", "checksum")):
        message = bench("data", "download", "officehome", expect=1).err
        assert cause in message and "--data FOLDER" in message
        with pytest.raises(InputError, match="bench data download officehome"):
            load("officehome")
        assert not any(file.stat().st_size for file in Path("data").rglob("*.parquet*"))
    hub.fault = None
    bench("data", "download", "officehome")
    assert load("officehome").spec.images == 72


def test_a_broken_download_resumes(hub, bench):
    hub.fault = "drop"
    bench("data", "download", "officehome", expect=1)
    kept = next(Path("data").rglob("*.partial")).stat().st_size
    hub.fault = None
    hub.requests.clear()
    bench("data", "download", "officehome")
    assert kept > 0 and hub.requests[0][1] == f"bytes={kept}-"
    assert load("officehome").spec.images == 72


def test_refusals_come_before_any_request(hub, bench, monkeypatch):
    assert "no verified source" in bench("data", "download", "vlcs", expect=2).err
    Path("data/OfficeHome/mine").mkdir(parents=True)
    assert "exists but is not" in bench("data", "download", "officehome", expect=2).err
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "GB free" in bench("data", "download", "officehome", "--data", "other", expect=2).err
    assert not hub.requests


def test_a_busy_hub_is_asked_again_and_not_for_ever(hub, bench, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.statuses = [503] * 4
    assert "status 503" in bench("data", "download", "officehome", expect=1).err
    hub.statuses = [503, 429, 502]
    bench("data", "download", "officehome")
    assert load("officehome").spec.images == 72


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(f"DATL-5ae2701/{name}", data)
    return content.getvalue()


def test_office31_is_pinned_by_its_images_and_not_by_their_zip(bench, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    classes = [f"thing{number}" for number in range(31)]
    files = sorted(
        draw_tree(Path("original"), dict.fromkeys(("amazon", "dslr", "webcam"), 62), classes).glob("*/*/*")
    )
    paths = {f"{file.parts[1]}/images/{file.parts[2]}/{file.name}": file for file in files}
    pins = {
        "images_sha256": json_digest({name: file_digest(file) for name, file in paths.items()}),
        "size": sum(file.stat().st_size for file in files),
    }
    members = {f"Office31/{name}": file.read_bytes() for name, file in paths.items()}
    first = next(iter(members))
    members |= {"main.py": b"", "results/plot.png": b"no image", "Office31/.DS_Store": b"litter"}
    moved = {name.replace("thing0/", "../") if name == first else name: members[name] for name in members}
    for wrong in (
        zipped(members | {first: members[first][::-1]}),
        zipped(moved),
        zipped(members)[:999],
        b"<html>",
    ):
        with serving_archive("office31", wrong, **pins):
            assert "pinned checksum" in bench("data", "download", "office31", expect=1).err
        assert not any(file.stat().st_size for file in Path("data").rglob("*") if file.is_file())
    with serving_archive("office31", zipped(members, zipfile.ZIP_STORED), **pins) as server:
        assert "Saenko" in bench("data", "download", "office31").err
    assert server.tokens == {"/archive.zip": None}
    assert identity(load("office31")) == identity(load("office31", Path("original")))


@pytest.fixture
def pacs_hub():
    domains = dict.fromkeys(("photo", "art_painting", "cartoon", "sketch"), 14)
    files = sorted(draw_tree(Path("original"), domains, KNOWN["pacs"].classes).glob("*/*/*"))
    Path("lists").mkdir()
    for domain in domains:
        lines = [
            f"{file.relative_to('original')} {KNOWN['pacs'].classes.index(file.parent.name) + 1}\n"
            for file in files
            if file.parts[1] == domain
        ]
        for split, own in (("train", lines[::2]), ("crossval", lines[1::2]), ("test", lines)):
            Path(f"lists/{domain}_{split}_kfold.txt").write_text("".join(own))
    with serving("pacs", [parquet_of(files)], sorted(Path("lists").iterdir())) as server:
        yield server


def test_the_token_goes_to_the_hub_alone(pacs_hub, bench, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    bench("data", "download", "pacs")
    sent = {(path.split("/")[1], token) for path, token in pacs_hub.tokens.items()}
    assert sent == {("datasets", "Bearer hf_mine"), ("lists", None)}


def test_lists_that_are_out_of_reach_are_missed_first_and_can_be_supplied(pacs_hub, bench):
    pacs_hub.files = {path: content for path, content in pacs_hub.files.items() if "/lists/" not in path}
    message = bench("data", "download", "pacs", expect=1).err
    assert "these 12 files" in message and "sketch_train_kfold.txt" in message and len(pacs_hub.requests) == 1
    shutil.copytree("lists", re.search("put them into '(.*?)'", message)[1], dirs_exist_ok=True)
    bench("data", "download", "pacs")
    assert load("pacs").spec.split == "official"


def test_the_manuals_way_onto_a_node_with_no_network(pacs_hub, bench, monkeypatch, no_plots):
    weights = to_bytes(timm.create_model("test_resnet").state_dict())
    pacs_hub.files["/timm/test_resnet.r160_in1k/resolve/main/model.safetensors"] = weights
    small = "--set backbone=test_resnet --set image_size=32 --set rounds=1 --targets P --seeds 0 --device cpu"
    section = (ROOT / "docs/clusters.md").read_text().partition("## A node with no network")[2]
    connected, offline = (block.splitlines() for block in re.findall(r"```sh\n(.*?)```", section, re.S)[:2])

    def follow(lines):
        for words in map(str.split, lines):
            printed = bench(*words[1:], *(small.split() if words[1] == "run" else []))
        return printed.out

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    follow(connected)
    shutil.rmtree("hub")
    shutil.move("kit", "node/kit")
    monkeypatch.chdir("node")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pacs_hub.requests.clear()
    assert "test_resnet.r160_in1k" in follow(offline) and not pacs_hub.requests
