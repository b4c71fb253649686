"""Parts that are added to every row."""

from pathlib import Path

import pytest

from helpers import flags, plan_of, report_file

pytestmark = pytest.mark.usefixtures("no_plots")
ONE_CELL = ["--targets=d", "--seeds=0", "--jobs=1"]


def gains(printed):
    lines = printed.partition("Over")[2].split("\n\n")[0].splitlines()[2:]
    return {tuple(line.split()[:2]) for line in lines}


def test_a_row_that_has_a_part_keeps_its_own(tiny):
    jobs = plan_of(["fedavg", "fedsr", "fedprox:mu=1"], tiny, with_=["fedprox:mu=2", "ga"]).jobs
    assert {job.spec.recipe() for job in jobs} == {
        "fedprox:mu=2.0+ga",
        "fedprox:mu=2.0+fedsr+ga",
        "fedprox:mu=1.0+ga",
    }


def test_gains_are_over_the_same_rows_without_the_parts_if_those_ran(tiny, bench):
    bench("run", "--methods=fedavg,fedsr", *ONE_CELL, *flags(tiny))
    printed = bench("run", "--methods=fedavg,fedsr,am", "--with=fedprox+ga", *ONE_CELL, *flags(tiny)).raw
    expected = {("fedprox+ga", "fedavg"), ("fedprox+fedsr+ga", "fedsr")}
    assert expected <= gains(printed) and not any(base == "am" for _, base in gains(printed))
    assert expected <= gains(bench("report").raw)


def test_a_stack_is_compared_with_each_half_that_ran(tiny, bench):
    printed = bench("run", "--methods=am,fedsr,fedsr:l2=1,am+fedsr", *ONE_CELL, *flags(tiny)).raw
    assert gains(printed) == {("am+fedsr", "am"), ("am+fedsr", "fedsr")}


def test_a_suite_adds_its_parts_and_the_commands_to_rows_and_titles(tiny, bench):
    Path("paper.toml").write_text(
        'format = 3\nwith = "ga"\nbaseline = "fedavg"\n'
        'rows = [{ recipe = "fedavg" }, { recipe = "fedsr", title = "Ours" }]\n'
    )
    printed = bench("reproduce", "paper.toml", "--with=am", *ONE_CELL, *flags(tiny)).out
    assert "Ours + ga + am" in printed and "missing" not in printed
    recipes = {line.split(",")[1] for line in report_file("runs.csv").read_text().splitlines()[1:]}
    assert recipes == {"am+ga", "am+fedsr+ga"}
    assert "Ours + ga missing" in bench("report", "--suite=paper.toml").out


@pytest.mark.parametrize(
    ("added", "message"), [("fedadg", "each need the hook `client_train`"), ("fedsm", "Did you mean")]
)
def test_a_part_that_cannot_be_added_is_refused(tiny, bench, added, message):
    assert message in bench("run", "--methods=fedavg,scaffold", "--with", added, *flags(tiny), expect=2).err
