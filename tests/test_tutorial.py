"""The tutorial's own files and commands, from its first line to the PDF."""

import io
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import feddg_bench
from helpers import ROOT, report_file

PAGE = (ROOT / "docs/tutorial.md").read_text().partition("## 5.")[0]  # The rest downloads PACS.
QUICKER = ["--set", "rounds=1", "--jobs", "1"]  # Added to the commands that train.


def follow(bench):
    """Save each file and run each command. Return what the commands printed, in order."""
    printed = []
    for name, language, text in re.findall(r"(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if name:
            Path(name).write_text(text)
        elif language != "text":
            assert language == "sh", f"The page doesn't say where to save this:\n{text}"
            for program, *words in map(shlex.split, text.splitlines()):
                if program == "bench":
                    printed.append(bench(*words, *QUICKER * (words[0] in ("run", "tune", "reproduce"))))
                else:
                    subprocess.run([program, *words], stdin=subprocess.DEVNULL, check=True)
    return printed


@pytest.mark.slow
def test_the_tutorial(bench, no_plots):
    demo, check, first_try, tuning, trials, suite = follow(bench)

    assert "24 training(s)" in demo.err and report_file("report.html").is_file()
    assert " ".join(re.search(r"```text\n(.*)", PAGE)[1].split()) in demo.out
    assert check.out.endswith("Every check passed.")
    assert "modest:strength=0.2" in first_try.out
    assert "48 training(s), of which 2 are done" in tuning.err
    assert pd.read_csv(io.StringIO(trials.raw)).groupby("recipe").size().to_dict() == {
        "fedavg": 24,
        "modest": 24,
    }
    assert "72 training(s), of which 48 are done" in suite.err

    assert "shrink" not in suite.err + Path("paper.log").read_text(errors="replace")
    pdf = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout
    assert "Accuracy (%) on unseen domains." in pdf and re.search(
        r"strength +log-uniform from 0.003 to 0.3", pdf
    )
    chosen = feddg_bench.report().dropna(subset="trial")
    for recipe, title in {
        "fedavg": "FedAvg",
        "modest": "Modest (ours)",
        "modest+ga": "Modest + GA (ours)",
    }.items():
        by_target = chosen[chosen.recipe == recipe].groupby("target").accuracy.mean()
        row = re.search(rf"^ *{re.escape(title)} +\d.*", pdf, re.M)[0]
        assert re.findall(r"([\d.]+) ?±", row) == [f"{mean:.1f}" for mean in [*by_target, by_target.mean()]]
