"""`mtplx tune`. These tests run on a simulated clock."""

import json

import pytest

import mtplx
from mtplx.settings.config_file import read_config
from tests.support.simulated_time import SimulatedTime


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    return SimulatedTime().install(monkeypatch)


def test_tune_stores_what_it_prints(cli, config, checkpoint):
    options = "tune", "--model", checkpoint(), "--budget", 30, "--max-tokens", 30
    report = json.loads(cli(*options, "--json", "--no-save", "--depths", "1,2").stdout)
    assert [row["depth"] for row in report["candidates"]] == [0, 1, 2]
    assert all(row["tok_s"] > 0 and row["tokens_per_forward"] >= 1 for row in report["candidates"])
    assert not config.exists()
    printed = cli(*options).stdout.splitlines()[-1]
    (profile,) = read_config(config).profiles
    assert printed == f"Depth = {profile.depth} (optimal)"
    again = cli(*options)
    assert ("--retune" in again.stderr, again.stdout.splitlines()[-1]) == (True, printed)
    reply = json.loads(
        cli(
            "run",
            "x",
            "--model",
            checkpoint(),
            "--max-tokens",
            2,
            "--generation-mode",
            "mtp",
            "--json",
        ).stdout
    )
    assert reply["stats"]["depth"] == profile.depth


def test_a_trimmed_vocabulary_that_wins_its_race_is_stored_and_used(
    cli, config, checkpoint, monkeypatch
):
    def trimmed(race):
        return next(setting for setting in race.samples[0] if setting.draft_vocab)

    monkeypatch.setattr("mtplx.tuning.candidates.DRAFT_VOCABULARY", 32)
    monkeypatch.setattr("mtplx.tuning.race.Race.winner", trimmed)
    monkeypatch.setattr("mtplx.tuning.race.Race.is_conclusive", lambda race: True)
    printed = cli("tune", "--model", checkpoint(), "--budget", 20, "--depths", 1).stdout
    assert "from the first 32 tokens" in printed
    assert mtplx.load(checkpoint()).options().speculation.draft_vocab == 32


def test_an_interrupted_tune_stores_nothing(cli, config, checkpoint, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mtplx.tuning.race.Race.run", interrupt)
    cli("tune", "--model", checkpoint(), "--budget", 1, code=1)
    assert not config.exists()
