"""What each level of a folder stands for, and copies of DomainNet as people have them."""

import re
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from feddg_bench import InputError
from feddg_bench.data.readers import tree
from helpers import draw_image, flags, identity, load

SIX = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
FOUR = ("clipart", "painting", "real", "sketch")


def lay_out(pattern, domains="ab", classes=("bike", "mug"), splits=("train", "train", "val", "test")):
    for domain, label, (index, split) in product(domains, classes, enumerate(splits)):
        draw_image(Path(pattern.format(d=domain, c=label, i=index, s=split)), (domain, label, index))
    return pattern.partition("/")[0]


@pytest.mark.parametrize(
    "pattern",
    [
        "set/{d}/images/{c}/{i}.png",
        "set/{d}/{d}/{c}/{i}.png",
        "set/{d}/release of {d}/rgb/{c}/{i}.png",
        "set/images/{d}/{c}/{i}.png",
        "set/{d}/{c}/images/{i}.png",
        "set/{d}/{c}/{c} number {i}/x.png",
    ],
)
def test_a_wrapper_is_never_a_class(pattern):
    Path("set/a/annotations").mkdir(parents=True)
    found = load(lay_out(pattern))
    assert found.spec.classes == ["bike", "mug"]
    assert identity(found) == identity(load(lay_out("plain/{d}/{c}/{i}.png")))


def test_a_domains_only_class_is_no_wrapper():
    lay_out("set/{d}/{c}/{i}.png")
    found = load(lay_out("set/{d}/{c}/scan {i}/x.png", "c", ["mug"]))
    assert found.spec.classes == ["bike", "mug"] and found.spec.images == 20


@pytest.mark.parametrize(
    "pattern",
    [
        "set/{d}/images/{s}/{c}/{i}.png",
        "set/{d}/{s}/images/{c}/{i}.png",
        "set/{d}/{s}_set/{c}/{i}.png",
        "set/{d}/{s}2017/{c}/{i}.png",
        "set/{d}/seg_{s}/seg_{s}/{c}/{i}.png",
        "set/{d}/{c}/{s}/{i}.png",
    ],
)
def test_split_folders_give_the_split_wherever_they_stand(pattern):
    found = load(lay_out(pattern))
    assert {(Path(item.path).stem, item.split) for item in found.items} == set(
        zip("0123", ("train", "train", "val", "test"), strict=True)
    )
    assert identity(found) == identity(load(lay_out("plain/{d}/{s}/{c}/{i}.png")))


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["set/{d}/{s}/{c}{i}.png"], "in no class folder"),
        (["set/{s}_data/{d}/{c}/{i}.png"], "starts with splits"),
        (["set/{d}/{s}/{c}/{i}.png", "set/{d}/extra/{c}/{i}.png"], "extra, test, train, val, which are"),
        (["set/{d}/images/{c}/{i}.png", "set/{d}/depth/{c}/{i}.png"], "depth, images, which are neither"),
        (["set/{d}/images/{c}{i}.png", "set/{d}/depth/{c}{i}.png"], "depth, images, which are neither"),
        (["set/{d}/shot {i}/{c}/x.png"], "could be shot 0, .*, or the folders in shot 0: bike, mug"),
        (["set/{d}/train/{c}/{i}.png", "set/{d}/unlabelled/{c}{i}.png"], "the folders in train: bike, mug"),
    ],
)
def test_a_level_that_is_unclear_is_refused(patterns, message):
    with pytest.raises(InputError, match=message):
        load(*set(map(lay_out, patterns)))


@pytest.mark.parametrize(
    "patterns",
    [
        ["set/{d}/images/{c}{i}.png", "set/{d}/masks/{c}{i}.png"],
        ["set/{d}/images/{c}/{i}.png", "set/{d}/masks/{c}/{i}.png"],
        ["set/{d}/{c}/images/{i}.png", "set/{d}/{c}/masks/{i}.png"],
        ["set/images/{c}/{d}{i}.png", "set/labels/{c}/{d}{i}.png"],
        ["set/{d}/imagesTr/{c}{i}_0000.png", "set/{d}/labelsTr/{c}{i}.png"],
        ["set/{d}/img/{c}{i}.png", "set/{d}/depth/{c}{i}.png", "set/{d}/Ground Truth/p{c}{i}.png"],
        ["set/{d}/JPEGImages/{c}{i}.jpg", "set/{d}/SegmentationClass/{c}{i}.png"],
        ["set/{d}/CXR/{c}{i}.jpg", "set/{d}/annotations/{c}{i}_mask.png"],
        ["set/{d}/{c}/scan ({i}).png", "set/{d}/{c}/scan ({i})_mask.png"],
    ],
)
def test_a_segmentation_set_is_refused(patterns):
    with pytest.raises(
        InputError, match="looks like the segmentation of .* Only classification is supported"
    ):
        load(*set(map(lay_out, patterns)))


@pytest.mark.parametrize(
    "classes",
    [
        ["mask", "no_mask"],
        ["mask", "unmasked"],
        ["gloves", "gowns", "masks"],
        ["label_0", "label_1"],
        ["mask_images", "no_mask_images"],
        ["normal_images", "other", "with_mask"],
    ],
)
def test_classes_that_only_sound_like_masks_are_kept(classes):
    assert load(lay_out("set/{d}/{c}/{i}.png", classes=classes)).spec.classes == classes


@pytest.mark.parametrize("below", ["{c}/{i}.png", "images/{c}/{i}.png", "{s}/{c}/{i}.png"])
@pytest.mark.parametrize("copies", [["pacs_data"], ["dct2_images", "pacs_data"]])
def test_an_archive_one_level_deeper_is_refused_with_the_folder_to_give(copies, below):
    pacs = ("art_painting", "cartoon", "photo", "sketch")
    for copy in copies:
        lay_out(f"archive/{copy}/{copy}/{{d}}/{below}", pacs, ("dog", "horse"))
        lay_out(f"archive/{copy}/{copy}/{{d}}/{below}", pacs[1:], ("house",))
    with pytest.raises(InputError, match="could be art_painting, .*: dog, horse") as refusal:
        load("archive")
    found = load(re.search("give '(.*)' as", str(refusal.value))[1])
    assert found.spec.name == "pacs" and found.spec.classes == ["dog", "horse", "house"]


@pytest.mark.parametrize(
    "parts",
    [
        ["photo_test", "photo_train"],
        ["photo", "photo-val"],
        ["testA", "trainA"],
        ["site1_testset", "site1_trainset"],
        ["photo_test", "photo_train1", "photo_train2"],
        ["test", "train"],
    ],
)
def test_splits_of_one_domain_are_refused_as_domains(parts):
    lay_out("set/{d}/{c}/{i}.png", [*parts, "sketch"])
    rows = [f"{file},{file.parts[1]},{file.parts[2]}" for file in Path("set").rglob("*.png")]
    Path("set.csv").write_text("\n".join(["path,domain,label", *rows]))
    for dataset in ("set", "set.csv"):
        with pytest.raises(InputError, match=f"domains {', '.join(parts)} are named like splits of one"):
            load(dataset)


@pytest.mark.parametrize(
    "domains",
    [["site1_train", "site2_train", "site3_test"], ["bus", "car", "train"], ["dev1_day", "dev2_day"]],
)
def test_different_domains_may_have_a_split_in_their_names(domains):
    assert load(lay_out("set/{d}/{c}/{i}.png", domains)).spec.domains == domains


def test_names_that_only_sound_like_splits_are_kept():
    found = load(lay_out("set/{d}/{c}/{i}.png", ("train1", "train2", "test"), ("train", "valid", "car")))
    assert (
        len(found.spec.domains) == len(found.spec.classes) == 3 and "named like splits" in found.warnings[0]
    )


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ([{"classes": ["mug"]}], "has one class"),
        ([{}, {"domains": "c", "classes": ["0", "1"]}], "The target c shares no class"),
        ([{}, {"domains": "c", "splits": ["test"]}], "0 training image"),
        ([{"splits": ["train"]}], "no validation images"),
    ],
)
def test_check_refuses_what_run_refuses(bench, layouts, message):
    for layout in layouts:
        lay_out("set/{d}/{s}/{c}/{i}.png", **layout)
    assert message in bench("data", "check", "set", expect=2).err
    assert message in bench("run", "--methods", "fedavg", *flags("set"), "--dry-run", expect=2).err


def test_folders_past_the_limits_are_refused(monkeypatch):
    lay_out("set/{d}/{c}/{i}.png")
    draw_image(Path("set/a/mug", *"x" * (tree.MAX_DEPTH - 2), "deep.png"), 0)
    assert load("set").spec.images == 17
    with monkeypatch.context() as patch, pytest.raises(InputError, match="more than 20 files and folders"):
        patch.setattr(tree, "MAX_ENTRIES", 20)
        load("set")
    Path("set/a/mug", *"x" * (tree.MAX_DEPTH - 1)).mkdir()
    with pytest.raises(InputError, match="more than 32 folders deep"):
        load("set")


def domainnet(domains=SIX, classes=("bird", "zebra")):
    lay_out("domainnet/{d}/{c}/{i}.png", domains, classes)


def write_lists(folder, domains=SIX, classes=("bird", "zebra"), train="012", test="3"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for domain, (split, indices) in product(domains, {"train": train, "test": test}.items()):
        lines = [f"{domain}/{c}/{i}.png {label}\n" for label, c in enumerate(classes) for i in indices]
        Path(folder, f"{domain}_{split}.txt").write_text("".join(lines))


def validated(found):
    return Counter(Path(item.path).stem for item in found.items if item.split == "val")


@pytest.mark.parametrize(("domains", "listed"), [(SIX, FOUR), (FOUR, FOUR), (SIX, SIX)])
def test_lists_of_a_subset_beside_the_official_ones_are_named_and_passed_over(domains, listed):
    domainnet(domains)
    write_lists("domainnet/splits")
    write_lists("domainnet/a_small_split", listed, train="3", test="0")
    found = load("domainnet", Path("domainnet"))
    assert found.spec.split == "official" and validated(found) == {"3": 2 * len(domains)}
    assert sum("a_small_split' are not used: clipart_test.txt" in line for line in found.warnings) == 1
    assert found.spec.title == ("DomainNet" if domains == SIX else "DomainNet (4 of 6 domains)")


def test_minidomainnets_lists_alone_are_never_called_official():
    domainnet(FOUR)
    write_lists("domainnet/splits_mini", FOUR)
    assert load("domainnet", Path()).spec.split == "listed"
    domainnet()
    found = load("domainnet", Path())
    assert found.spec.split == "seeded" and "splits_mini' are not used" in found.warnings[0]


def test_some_domains_given_by_path_are_read_as_under_any_name():
    domainnet(FOUR)
    found = load("./domainnet")
    assert "lacks DomainNet's infograph, quickdraw" in found.warnings[0]
    assert identity(found) == identity(load(Path("domainnet").rename("mine")))


def test_two_domains_of_another_set_are_not_taken_for_domainnet():
    lay_out("office/{d}/{c}/{i}.png", ("Art", "Clipart", "Product", "Real"))
    with pytest.raises(InputError, match="DomainNet is not in"):
        load("domainnet", Path("office"))


def test_some_classes_keep_their_official_split_but_a_lost_folder_is_noticed():
    domainnet()
    write_lists("domainnet", classes=("anvil", "bird", "zebra"))
    found = load("domainnet", Path())
    assert validated(found) == {"3": 12} and not found.unreadable and found.spec.skipped == 0
    assert sum("anvil" in warning for warning in found.warnings) == 1
    Path("domainnet/real/bird").rename("lost")
    assert len(load("domainnet", Path()).unreadable) == 4


@pytest.mark.parametrize("place", ["set/image_list/a_val.txt", "set/a/test.csv", "splits/held out.txt"])
def test_any_list_that_is_not_used_is_named(place):
    lay_out("set/{d}/{c}/{i}.png")
    Path(place).parent.mkdir(exist_ok=True)
    Path(place).write_text("a/mug/1.png 1\n", "utf-16")
    Path("set/README.txt").write_text("Two domains.")
    Path("another_set.txt").write_text("photo/dog/1.png 0")
    [warning] = load("set").warnings
    assert f"are not used: {Path(place).name}." in warning
