from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feddg_bench import InputError
from feddg_bench.config.layers import load_layers
from feddg_bench.config.recipe import parse
from feddg_bench.config.registry import Registry
from feddg_bench.config.request import seed_list
from feddg_bench.config.resolve import resolve
from feddg_bench.config.settings import Settings

DEMO = load_layers("demo", None, {})


def test_precedence_is_preset_file_flags_recipe():
    Path("my.toml").write_text(
        "lr = 0.3\nrounds = 7\nlocal_steps = 4\n[fedsr]\nl2 = 0.5\ncmi = 0.5\nsamples = 5\n"
    )
    layers = load_layers("demo", Path("my.toml"), {"lr": "0.4", "fedsr.cmi": "0.6", "fedsr.samples": "6"})
    settings, method = layers.settings(), resolve("fedsr:samples=7", layers, Registry()).methods[0]
    assert (
        settings.batch_size,
        settings.rounds,
        settings.lr,
        settings.local_epochs,
        settings.local_steps,
    ) == (32, 7, 0.4, None, 4)
    assert method.label == "fedsr:cmi=0.6:l2=0.5:samples=7"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding):
    Path("conf/my wéights").mkdir(parents=True)
    Path("conf/my wéights/a.pth").touch()
    text = (
        "\nLR\xa0=\xa01e-2\nBatch-Size = '8'\nOptimizer = 'AdamW'\nweights = 'my"
        " wéights\\a.pth'\n\n[GA]\nStep = 0.1"
    )
    Path("conf/my.toml").write_text(text, encoding, newline="\r\n")
    expected = {
        "lr": 0.01,
        "batch_size": 8,
        "optimizer": "adamw",
        "weights": Path("conf/my wéights/a.pth").resolve(),
        "ga.step": 0.1,
    }
    assert load_layers("demo", Path("conf/my.toml"), {}).changes == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("lr = 1\nrounds 3", "line 2"), ("lr = 1\nLR = 2", "twice"), ("rounds = true", "a number")],
)
def test_a_bad_config_is_named(text, message):
    Path("my.toml").write_text(text)
    with pytest.raises(InputError, match=f"my.toml.*{message}"):
        load_layers("demo", Path("my.toml"), {})


def test_the_paper_preset_is_the_papers_protocol():
    settings = load_layers("paper", None, {}).settings()
    assert settings == Settings(copies="skip")
    assert (settings.rounds, settings.local_epochs, settings.batch_size, settings.image_size) == (
        40,
        5,
        16,
        224,
    )


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("tent+ga", ["fedavg", "ga", "tent"]),
        ("SWA + FedASAM", ["fedasam", "swa", "size"]),
        ("FedASAM_SWA:start=0.5:rho=1", ["fedasam:rho=1.0", "swa:start=0.5", "size"]),
        ("fedprox:mu=1e+1+ga:variant=Released:step=0.2", ["fedprox:mu=10.0", "ga:variant=released"]),
        ("fedprox:mu=0.10", ["fedprox", "size"]),
    ],
)
def test_spellings(text, labels):
    assert [choice.label for choice in resolve(text, DEMO, Registry()).choices() if choice] == labels


@given(
    st.floats(0, 1e20),
    st.permutations(range(3)),
    st.sampled_from([str.upper, str.lower, str.title]),
    st.sampled_from(["", " ", "\t"]),
)
def test_case_spaces_and_order_do_not_matter(mu, order, case, gap):
    parts = [f"fedprox:mu={mu!r}", "ga:variant=released", "tent"]
    typed = case("+".join(parts[i] for i in order))
    for mark in ":=":
        typed = typed.replace(mark, f"{gap}{mark}{gap}")
    recipe = resolve(gap + typed + gap, DEMO, Registry())
    assert (recipe.method.mu, recipe.weighting.part.variant, recipe.stage.name) == (
        mu,
        "released",
        "tent",
    )
    assert resolve("+".join(choice.label for choice in recipe.choices()), DEMO, Registry()) == recipe


@given(st.text("ab1e+:=. -", max_size=14))
def test_any_text_is_a_recipe_or_a_clear_error(text):
    try:
        assert all(name and name == name.strip() for name in parse(text))
    except InputError as error:
        assert "Write it like" in str(error) or "twice" in str(error)


@given(st.lists(st.integers(0, 10**6), min_size=1, unique=True))
def test_seed_lists_round_trip(seeds):
    assert seed_list(" , ".join(map(str, seeds))) == seed_list(seeds) == seeds
