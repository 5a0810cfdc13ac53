"""Precedence, and the config file."""

import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import mtplx
from mtplx.settings.config_file import read_config, store_profile
from mtplx.settings.profiles import Profile


def test_precedence(checkpoint, llama, config, monkeypatch):
    def depth(request=None, **flags):
        return (
            mtplx.load(checkpoint(), experimental=True, generation_mode="mtp", **flags)
            .options(depth=request)
            .speculation.depth
        )

    assert depth() == 3
    store_profile(config, Profile(setup=llama.setup, depth=1))
    assert depth() == 1
    config.write_text("depth = 2\n" + config.read_text())
    assert depth() == 2
    monkeypatch.setenv("DRAFT", "4")
    assert (depth(), depth(depth=5), depth(6, depth=5)) == (4, 5, 6)


def test_llama_cpps_variables(checkpoint, monkeypatch):
    for name, value in {
        "SPEC_TYPE": "Draft-MTP, ngram-mod",
        "SPEC_DRAFT_N_MAX": "16",
        "SPEC_DRAFT_P_MIN": "0.8",
        "THINK_BUDGET": "9",
    }.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    monkeypatch.setenv("DRAFT", "-1")
    options = mtplx.load(checkpoint()).options()
    chosen = options.speculation
    assert (chosen.sources, chosen.depth, chosen.p_min, chosen.steering) == (
        ("draft-mtp", "ngram"),
        16,
        0.8,
        "fixed",
    )
    assert options.reasoning_budget == 9
    monkeypatch.setenv("LLAMA_ARG_SPEC_DRAFT_P_MIN", "high")
    with pytest.raises(
        mtplx.OptionError, match="LLAMA_ARG_SPEC_DRAFT_P_MIN must be a number from 0 to 1"
    ):
        mtplx.load(checkpoint())


@pytest.mark.parametrize(
    ("server", "asked", "depth", "sources"),
    [
        ({"generation_mode": "ar"}, {"depth": 2}, 2, ("draft-mtp",)),
        ({"depth": 0}, {"generation_mode": "mtp"}, 3, ("draft-mtp",)),
        ({"spec_draft_n_max": 16}, {"depth": 1}, 1, ("draft-mtp",)),
        ({"depth": 2}, {"generation_mode": "ar"}, 0, ()),
        ({"generation_mode": "ar"}, {"spec_type": "ngram"}, 0, ("ngram",)),
        ({"generation_mode": "mtp"}, {"speculative_ngram": True}, 3, ("draft-mtp", "ngram")),
    ],
)
def test_a_request_overrides_whatever_would_undo_it(checkpoint, server, asked, depth, sources):
    chosen = mtplx.load(checkpoint(), **server).options(**asked).speculation
    assert (chosen.depth, chosen.sources) == (depth, sources)


def test_a_stale_profile_is_reported_and_not_used(checkpoint, llama, config):
    assert "not tuned" in llama.advice()
    store_profile(config, Profile(setup=llama.setup.model_copy(update={"mlx": "0.1"}), depth=1))
    model = mtplx.load(checkpoint())
    assert "stale (mlx changed)" in model.advice()
    assert model.options().speculation.depth == 3
    store_profile(config, Profile(setup=llama.setup, depth=2, p_min=0.4))
    assert len(read_config(config).profiles) == 1
    tuned = mtplx.load(checkpoint(), generation_mode="mtp")
    assert (
        tuned.advice(),
        tuned.options().speculation.p_min,
        tuned.options(depth=2).speculation.p_min,
    ) == (None, 0.4, 0)


def test_tunes_at_once_lose_nothing_and_keep_the_users_text(llama, config):
    own = "# mine\ntemperature = 0.5  # warm\n"
    config.write_text(own)
    profiles = [
        Profile(setup=llama.setup.model_copy(update={"model": f'm"{i}\n'}), depth=i % 4)
        for i in range(12)
    ]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda profile: store_profile(config, profile), profiles))
    stored = read_config(config)
    assert sorted(stored.profiles, key=repr) == sorted(profiles, key=repr)
    assert stored.values == {"temperature": 0.5}
    assert own in config.read_text()
    assert tomllib.loads(config.read_text())["format"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ordinary_config_reads_like_a_clean_one(config, encoding):
    config.write_text('\r\nTop-K = "7"\r\n\r\nGeneration_Mode = "MTP"\r\n', encoding, newline="")
    assert read_config(config).values == {"top_k": 7, "generation_mode": "mtp"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("depth = = 2", "line 1"),
        ("dept = 2", "Did you mean depth"),
        ("depth = 1.5", "whole number"),
        ("format = 9", "format 9"),
        ("[[profiles]]\ndepth = 1", "profile 1 lacks model"),
        ("[[profiles]]\ntemperature = 1", "top of the file"),
    ],
)
def test_a_damaged_config_is_named_and_never_overwritten(
    cli, config, llama, checkpoint, text, cause
):
    config.write_text(text)
    message = cli("tune", "--model", checkpoint(), code=1).stderr
    assert cause in message
    assert str(config) in message
    with pytest.raises(mtplx.ConfigError):
        store_profile(config, Profile(setup=llama.setup, depth=1))
    assert config.read_text() == text


def test_a_failed_write_leaves_the_old_config(llama, config, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    config.write_text("seed = 1\n")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(mtplx.ConfigError, match="No space"):
        store_profile(config, Profile(setup=llama.setup, depth=1))
    assert config.read_text() == "seed = 1\n"
