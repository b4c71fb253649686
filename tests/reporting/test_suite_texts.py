"""TOML's double quotes turn the start of many LaTeX commands into a control character."""

from pathlib import Path

import pytest

from records import store_row


def report(bench, line, **options):
    store_row("fedavg", [60])
    Path("s.toml").write_text(f'format = 2  # not "\\this"\n[[rows]]\nrecipe = "fedavg"\n{line}\n')
    return bench("report", "--suite=s.toml", "--format=latex", **options)


@pytest.mark.parametrize("command", ["textbf", "bf", "footnotesize", "newline", "rm"])
@pytest.mark.parametrize("quotes", ['"', '"""'])
def test_latex_in_double_quotes_is_refused(bench, command, quotes):
    refusal = report(bench, f"latex = {quotes}\\{command}{{Ours}}{quotes}", expect=2).err
    assert "line 4" in refusal and f"\\{command}" in refusal and "single quotes" in refusal


@pytest.mark.parametrize("text", [r"'\textbf{Ours}'", r'"\\textbf{Ours}"', r"""'''\textbf{Ours}'''"""])
def test_a_backslash_that_toml_keeps_reaches_the_table(bench, text):
    assert r"\textbf{Ours} &" in report(bench, f"latex = {text}").raw


def test_a_real_tab_is_refused(bench):
    assert "holds a tab" in report(bench, "latex = 'a\textbf{Ours}'", expect=2).err
