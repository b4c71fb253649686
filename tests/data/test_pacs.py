"""On the real images, when FEDDG_BENCH_DATA holds PACS and its official lists."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import feddg_bench
from feddg_bench.reporting.suites import shipped
from feddg_bench.store.bundle import as_stores
from feddg_bench.store.plans import read_plans
from helpers import identity, load
from hub import parquet_of, serving

# Where the domains are, and where the lists are.
LAYOUTS = {
    "official archive": ("kfold", None),
    "DomainBed": ("PACS", None),
    "Homework3": ("Homework3-PACS-master/PACS", None),
    "Dassl": ("pacs/images", "pacs/splits"),
    "GA": ("PACS/raw_images", "PACS/raw_images/Train val splits and h5py files pre-read"),
    "beside": ("kfold", "pacs_label"),
}


@pytest.fixture(scope="module")
def original(pacs):
    return load("pacs", pacs)


@pytest.fixture(scope="module")
def lists(pacs):
    return sorted({*pacs.glob("*/*_kfold.txt"), *pacs.glob("*/*/*_kfold.txt")})


def test_counts_and_the_official_split(original):
    assert (
        original.spec.letters == list("PACS") and original.spec.split == "official" and not original.warnings
    )
    counts = Counter((item.domain, item.split) for item in original.items)
    assert [counts[domain, "train"] for domain in original.spec.domains] == [1499, 1840, 2107, 3531]
    assert [counts[domain, "val"] for domain in original.spec.domains] == [171, 208, 237, 398]


def test_it_is_the_leaderboards_copy(original):
    (plan,) = read_plans(*as_stores([shipped.BUNDLE])).plans
    assert original.spec.identity in [row.spec.data.identity for row in plan.rows]


def test_every_layout_has_one_fingerprint_and_one_of_two_splits(original, lists):
    root, seeded = Path(original.items[0].path).parents[2], set()
    for name, (images, splits) in LAYOUTS.items():
        Path(name, images).mkdir(parents=True)
        for domain in original.spec.domains:
            Path(name, images, domain).symlink_to(root / domain)
        for file in lists if splits else []:
            Path(name, splits).mkdir(exist_ok=True)
            shutil.copyfile(file, Path(name, splits, file.name))
        found = load("pacs", Path(name))
        assert found.spec.fingerprint == original.spec.fingerprint, name
        if splits:
            assert identity(found) == identity(original), name
        else:
            seeded.add((found.spec.split, found.spec.split_sha256))
    assert [origin for origin, _ in seeded] == ["seeded"]


def test_the_download_equals_the_folder(original, lists, bench):
    with serving("pacs", [parquet_of([Path(item.path) for item in original.items])], lists):
        bench("data", "download", "pacs")
    assert identity(load("pacs")) == identity(original)
    shutil.rmtree("data")


@pytest.mark.slow
def test_a_brief_training_learns(pacs):
    settings = {"rounds": 2, "local_steps": 10, "image_size": 64}
    run = feddg_bench.run(
        "fedsr+ga", dataset="pacs", data=pacs, preset="cpu", targets="P", seeds=0, settings=settings
    )
    # Always answering the commonest class would give 19%.
    assert run.source_val[0] > 27 and run.steps[0] == 60
