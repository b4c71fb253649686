"""An image that was trained on earns no score."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feddg_bench
from feddg_bench import InputError
from helpers import draw_tree, flags, record_of, report_file, train

SIZES = {"a": 18, "b": 27, "c": 36, "d": 24}


def listed(root, copies):
    """Write a manifest in which each class's first image validates, after copying (source, copy) pairs."""
    for source, copy in copies:
        shutil.copy(root / source, root / copy)
    files = sorted(file.relative_to(root) for file in root.glob("*/*/*.png"))
    lines = [
        f"{file},{file.parts[1]},{file.parts[0]},{'val' if file.stem in ('0', '1', '2', 'v') else 'train'}"
        for file in files
    ]
    (root / "images.csv").write_text("\n".join(["path,label,domain,split", *lines]))
    return root / "images.csv"


def test_noise_that_is_half_copied_from_a_source_scores_as_chance():
    random = np.random.RandomState(0)
    for domain, count in {"a": 20, "b": 20, "d": 100}.items():
        for label in ("x", "y"):
            Path("noise", domain, label).mkdir(parents=True)
            for index in range(count):
                pixels = random.randint(0, 256, (16, 16, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(f"noise/{domain}/{label}/{index}.png")
    data = listed(
        Path("noise"),
        [(f"a/{c}/{3 + i % 10}.png", f"d/{c}/copy{i}.png") for c in "xy" for i in range(100)],
    )
    frame = train("fedavg", data, {"rounds": 10, "local_steps": 10, "lr": 0.03}, select="last")
    assert sum(record_of(frame, "fedavg").last.counts["d"].images) == 200
    assert frame.accuracy["fedavg"] == pytest.approx(50, abs=10)


def test_skipping_copies_equals_deleting_them_and_the_caption_counts_them(bench):
    clean = listed(draw_tree(Path("clean"), SIZES), [])
    copies = [("a/cat/3.png", "d/cat/x.png"), ("b/dog/4.png", "d/owl/x.png"), ("a/cat/6.png", "b/cat/v.png")]
    copied = listed(draw_tree(Path("copied"), SIZES), copies)
    ours, theirs = (train("ga,ga+tent", data, results=data.parent.name + "-runs") for data in (copied, clean))
    columns = ["accuracy", "source_val", "model_sha256"]
    assert ours[columns].equals(theirs[columns])
    caption = "are not scored: 2 image(s) of the target d, 1 validation image(s) in a run."
    assert caption in bench("report", "--results=copied-runs").out
    assert "copies" not in bench("report", "--results=clean-runs").out

    scored = train("ga", copied, {"copies": "score"}, results="scored")
    assert scored.run["fedavg+ga"] != ours.run["fedavg+ga"]
    assert sum(record_of(scored, "fedavg+ga", "scored").last.counts["d"].images) == 26
    assert "ARE SCORED: 2 image(s)" in bench("report", "--results=scored").out
    assert "--set copies=score" in bench("report", "--results=scored", "--format=html").out


def test_a_validation_domain_and_a_seeded_split_skip_them_too():
    data = listed(draw_tree(Path("data"), SIZES), [("a/cat/3.png", "c/cat/x.png")])
    record = record_of(train("fedavg", data, {"rounds": 1}, val_domains="c"), "fedavg")
    assert record.copies.validation == 1 and record.by_val_domain.val_domain * 36 / 100 % 1 < 1e-9

    twins = [(f"a/cat/{index}.png", f"d/cat/twin{index}.png") for index in range(0, 18, 3)]
    data = listed(draw_tree(Path("twins"), SIZES), twins)
    frame = train("fedavg", data, {"rounds": 1, "val_share": 0.5}, seeds="0-3").reset_index()
    records = [record_of(frame, line) for line in frame.index]
    assert len({each.copies.targets["d"] for each in records}) > 1
    assert all(sum(each.last.counts["d"].images) + each.copies.targets["d"] == 30 for each in records)


def test_copies_that_are_never_scored_change_no_id():
    data = listed(draw_tree(Path("data"), SIZES), [("a/cat/3.png", "a/cat/x.png")])
    skipped, scored = (train("fedavg", data, {"rounds": 1, "copies": each}) for each in ("skip", "score"))
    assert skipped.run["fedavg"] == scored.run["fedavg"]
    with pytest.raises(InputError, match="give the same runs"):
        train("fedavg", data, vary={"copies": ["skip", "score"]})


def test_the_id_is_the_same_whichever_targets_are_asked_for():
    data = listed(draw_tree(Path("data"), SIZES), [("a/cat/3.png", "b/cat/x.png")])
    alone, both = (train("fedavg", data, {"rounds": 1}, targets=each) for each in ("d", "a,d"))
    assert alone.run["fedavg"] in set(both.run)


def test_a_target_of_nothing_but_copies_is_refused():
    root = draw_tree(Path("data"), {"a": 18, "b": 27})
    (root / "d/cat").mkdir(parents=True)
    with pytest.raises(InputError, match="Every image of the target d is an exact copy"):
        train("fedavg", listed(root, [("a/cat/3.png", "d/cat/x.png")]))
    assert not Path("results").exists()


def test_a_papers_suite_scores_them_and_says_so(bench, no_plots):
    data = listed(draw_tree(Path("data"), SIZES), [("a/cat/3.png", "d/cat/x.png")])
    printed = bench("reproduce", "table2", *flags(data, rounds=1), "--targets=d", "--seeds=0", "--jobs=1").out
    assert "This protocol also scores exact copies" in printed and "ARE SCORED" in printed
    assert "GA's paper variant, with step 0.05" in printed and "step of 0.05 is unconfirmed" in printed
    assert feddg_bench.report().state.eq("done").all()


def test_data_without_copies_is_not_said_to_score_them(bench, tiny, no_plots):
    Path("s.toml").write_text('format = 2\n[[rows]]\nrecipe = "fedavg"\n')
    bench("reproduce", "s.toml", *flags(tiny, rounds=1), "--targets=d", "--seeds=0", "--jobs=1")
    page = report_file("report.html").read_text()
    assert "val_ties=later" in page and "copies=" not in page
