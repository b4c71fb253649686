"""WILDS's two sets, fixed splits in manifests, and subsets of classes."""

from collections import Counter
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench import InputError
from feddg_bench.data.catalog import KNOWN
from feddg_bench.data.dataset import prepare
from feddg_bench.data.sources import list_images
from helpers import draw_image, draw_tree, flags, identity, load, record_of, train


def camelyon17(patient="004"):
    rows = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for center in range(5):
        for x in range(6):
            slide = f"patient_004_node_{center}"
            draw_image(
                Path(f"wilds/camelyon17_v1.0/patches/{slide}/patch_{slide}_x_{x}_y_7.png"), (center, x), x % 2
            )
            rows.append(f"{len(rows) - 1},{patient},{center},{x},7,{x % 2},0,{center},{int(x > 3)}")
    Path("wilds/camelyon17_v1.0/metadata.csv").write_text("\n".join(rows))


def iwildcam(roles):
    rows = ["split,location_remapped,location,y,datetime,filename"]
    for camera, splits in enumerate(roles):
        for number, split in enumerate(splits):
            draw_image(Path(f"iwildcam_v2.0/train/{camera}-{number}.jpg"), (camera, number), number % 2)
            rows.append(
                f"{split},{camera},{900 - camera},{number % 2},2013-06-09 16:01:38.000,{camera}-{number}.jpg"
            )
    Path("iwildcam_v2.0/metadata.csv").write_text("\n".join(rows))
    return "iwildcam_v2.0"


def fixed(dataset, cache, data=None):
    return prepare(list_images(dataset, data, cache, fixed_split=True), 8, cache)


def test_camelyon17_has_wilds_roles_however_it_is_named_or_saved(cache):
    camelyon17()
    found = fixed("camelyon17", cache, Path("wilds"))
    assert (found.spec.fixed_validation, found.spec.fixed_targets) == (["center_1"], ["center_2"])
    assert found.spec.classes == ["normal", "tumor"] and not found.warnings
    assert Counter(item.split for item in found.items) == {"train": 12, "val": 6, "test": 12}
    assert identity(fixed("wilds/camelyon17_v1.0", cache)) == identity(found)
    camelyon17(patient="4")
    file = Path("wilds/camelyon17_v1.0/metadata.csv")
    file.write_text(file.read_text().replace(",", ";").replace("\n", "\r\n"), "utf-16")
    assert identity(fixed(str(file), cache)) == identity(found)
    plain = load(file)
    assert (
        plain.spec.split == "seeded" and len(plain.spec.domains) == 5 and "--split fixed" in plain.warnings[0]
    )
    file.write_text(file.read_text("utf-16") + "\n30;4;0;0;7;2;0;0;0")
    with pytest.raises(InputError, match="line 32: tumor and split must each be 0 or 1"):
        load(file)


def test_a_fixed_split_pools_its_test_domains_and_scores_in_domain_images(bench, no_plots):
    source = ["train"] * 6 + ["id_val"] * 2 + ["id_test"] * 3
    data = iwildcam([source, source, ["train"] * 4, ["val"] * 2, ["val"] * 3, ["test"] * 4, ["test"] * 1])
    frame = train("ga", data, targets=(), split="fixed", select="val-domain", results="results/runs")
    record = record_of(frame, "fedavg+ga", "results/runs")
    assert record.client_sizes == {"camera_000": 6, "camera_001": 6, "camera_002": 4}
    assert {name: own.images for name, own in record.selected.counts.items()} == {
        "2 test domains": [3, 2],
        "": [4, 2],
    }
    assert frame.in_domain_test.iloc[0] == 100 * sum(record.by_val_domain.counts[""].correct) / 6
    printed = bench("report").out
    assert "In-domain test Val domain Source val" in printed and "validates on 2 val domains" in printed


def test_many_targets_give_a_narrow_table(bench):
    data = iwildcam([["train"] * 4] * 16)
    train("ga", data, {"rounds": 1}, targets=(), sources="camera_000,camera_001", results="results/runs")
    printed = bench("report").raw
    assert "The CSV has each of the 14 targets" in printed and len(feddg_bench.report()) == 14
    assert max(map(len, printed.splitlines())) <= 110


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ([["train", "train", "test"], ["test"]], "camera_000 has both train and test images"),
        ([["train"] * 2, ["val", "test"]], "has both val and test images"),
        ([["train"] * 2, ["val"]], "has no test images"),
        ([["train", "tset"], ["test"]], "line 3: the split 'tset'"),
    ],
)
def test_a_fixed_split_that_is_none_is_refused(cache, roles, message):
    with pytest.raises(InputError, match=message):
        fixed(iwildcam(roles), cache)


def test_a_manifest_with_five_splits_is_read_both_ways(cache, tiny):
    roles = {"a": ["train", "train", "id_val", "ID test"], "b": ["train"], "c": ["val"], "d": ["test"]}
    rows = [",split,domain_remapped,domain,category,y,path"]
    for file in sorted(tiny.glob("*/*/*")):
        own = roles[domain := file.parts[-3]]
        rows.append(f"{len(rows)},{own[int(file.stem) % len(own)]},0,{domain},{file.parts[-2]},0,{file}")
    Path("metadata.csv").write_text("\n".join(rows))
    plain, found = load("metadata.csv"), fixed("metadata.csv", cache)
    assert identity(plain) == identity(load(tiny)) and "set aside" in plain.warnings[-1]
    assert Counter((item.domain, item.split) for item in found.items) == {
        ("a", "train"): 10,
        ("a", "val"): 4,
        ("a", "test"): 4,
        ("b", "train"): 27,
        ("c", "test"): 36,
        ("d", "test"): 24,
    }
    with pytest.raises(InputError, match="needs a split for every image"):
        fixed(str(tiny), cache)


def test_a_subset_of_classes_is_the_set_without_the_others(bench, cache, tiny, no_plots):
    def subset(*wanted):
        return prepare(list_images(str(tiny), None, cache, classes=wanted), 8, cache)

    for file in tiny.glob("*/[co]*/*"):
        (copy := Path("two", file.relative_to(tiny))).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())
    Path("keep.txt").write_text("# mine\r\nOwl\r\n\r\ncat\r\n", "utf-8-sig")
    assert identity(subset("cat", "owl")) == identity(subset("keep.txt")) == identity(load("two"))
    for wanted, message in {
        ("cat", "owk"): "Did you mean 'owl'",
        ("cat",): "needs two",
        ("kep.txt",): "keep.txt",
    }.items():
        with pytest.raises(InputError, match=message):
            subset(*wanted)
    where = ["--targets", "d", "--seeds", "0", "--jobs", "1", "--until-round", "1"]
    bench("run", "--methods", "fedavg", *flags(tiny), "--classes", "keep.txt", *where)
    printed = bench("report").out
    assert "tiny (2 of 3 classes)" in printed and "--classes" in printed


def test_fedbns_classes_of_domainnet_have_a_name(cache):
    ten = KNOWN["domainnet"].subsets["fedbn"]
    draw_tree(Path("domainnet"), {"clipart": 11, "real": 11}, ("anvil", *ten))
    listing = list_images("domainnet", Path(), cache, classes=["FedBN"])
    assert {item.label for item in listing.items} == set(ten) and len(ten) == 10


def test_domainnet_from_parquet_warns_of_its_seeded_split(tiny):
    import pyarrow as pa
    import pyarrow.parquet as pq

    images, domains = iter(sorted(tiny.glob("*/*/*"))), [domain.name for domain in KNOWN["domainnet"].domains]
    Path("domainnet").mkdir()
    for split in ("train", "test"):
        rows = [
            {"image": next(images).read_bytes(), "domain": d, "label": n % 2}
            for d in domains
            for n in range(4)
        ]
        pq.write_table(pa.Table.from_pylist(rows), f"domainnet/{split}-00000-of-00001.parquet")
    found = load("domainnet", Path())
    assert found.spec.split == "seeded" and any(
        "from Parquet validates on a seeded" in w for w in found.warnings
    )


def test_office31_is_found_in_its_own_layout():
    for domain in ("amazon", "dslr", "webcam"):
        for number in range(4):
            draw_image(Path(f"Office-31/{domain}/images/{'ab'[number % 2]}/{number}.png"), (domain, number))
    found = load("office31", Path()).spec
    assert (found.title, found.letters, found.classes) == ("Office-31", ["A", "D", "W"], ["a", "b"])
