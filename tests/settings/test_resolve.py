"""From settings, a profile and a model's defaults to how a generation drafts."""

from dataclasses import replace

import pytest

import mtplx
from mtplx.settings.config_file import store_profile
from mtplx.settings.profiles import Profile
from mtplx.settings.resolve import ModelDefaults, check_drafters, resolve
from mtplx.settings.schema import GenerationSettings
from mtplx.types import Sampling

MODEL = ModelDefaults(
    name="tiny",
    sampling=Sampling(),
    head_kind="draft-mtp",
    why_no_head="",
    depth_default=2,
    depth_max=4,
    draft_temperature=1.0,
)


@pytest.mark.parametrize(
    ("given", "tuned", "expected"),
    [
        ({}, None, ("live", 4, 32, 0)),
        ({}, {"depth": 0}, ("live", 4, 32, 0)),
        ({}, {"depth": 6, "p_min": 0.3}, ("live", 6, 32, 0)),
        ({}, {"depth": 1, "gated_depth": 8}, ("live", 8, 32, 0)),
        ({"generation_mode": "mtp"}, None, ("guarded", 2, 32, 0)),
        ({"generation_mode": "mtp"}, {"depth": 1, "p_min": 0.3, "gated_depth": 8}, ("guarded", 1, 32, 0.3)),
        ({"depth": 3}, {"depth": 1, "p_min": 0.3}, ("fixed", 3, 32, 0)),
        ({"depth": 3, "spec_draft_n_max": 2}, None, ("fixed", 2, 2, 0)),
        ({"spec_draft_n_max": 16}, None, ("fixed", 16, 16, 0)),
        ({"spec_draft_p_min": 0.5}, {"depth": 0}, ("fixed", 2, 32, 0.5)),
        ({"spec_type": "ngram", "spec_draft_n_max": 5}, None, ("fixed", 0, 5, 0)),
    ],
)  # fmt: skip
def test_steering_depths_and_p_min(llama, given, tuned, expected):
    profile = tuned and Profile(setup=llama.setup, **tuned)
    chosen = resolve(GenerationSettings(**given), MODEL, profile).speculation
    assert (chosen.steering, chosen.depth, chosen.lookup_depth, chosen.p_min) == expected


def test_a_new_drafter_needs_only_to_be_known():
    settings = GenerationSettings(spec_type="Suffix", spec_draft_n_min=20)
    with pytest.raises(mtplx.OptionError, match="must be one of none, ngram, not 'suffix'"):
        check_drafters(settings, ["ngram", "grammar"])
    check_drafters(settings, ["ngram", "suffix"])
    chosen = resolve(settings, replace(MODEL, head_kind=None), None).speculation
    assert (chosen.sources, chosen.depth, chosen.lookup_depth) == (("suffix",), 0, 32)


def test_n_min_cannot_be_over_what_the_head_may_draft():
    settings = GenerationSettings(spec_type="draft-mtp", spec_draft_n_min=5)
    with pytest.raises(mtplx.OptionError, match=r"n-min \(5\).*\(4\)"):
        resolve(settings, MODEL, None)


def test_the_advice_gives_the_depth_that_the_mode_uses(checkpoint, tmp_path):
    (tmp_path / "pack.toml").write_text(
        f'trunk = "{checkpoint()}"\nmtp_depth_default = 2\nmtp_depth_max = 4'
    )
    assert "using depths up to 4." in mtplx.load(tmp_path).advice()
    assert "using depth 2." in mtplx.load(tmp_path, generation_mode="mtp").advice()


def test_the_statistics_and_the_log_line_give_the_depth_that_auto_may_use(
    checkpoint, llama, config
):
    store_profile(config, Profile(setup=llama.setup, depth=1, gated_depth=6))
    model = mtplx.load(checkpoint(), max_tokens=2)
    result = model.generate("Hello")
    assert result.stats.depth == 6
    assert "depth=6 steering=live" in model.summary(result, model.options())
    assert model.generate("Hello", generation_mode="mtp").stats.depth == 1
