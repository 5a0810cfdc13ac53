"""What earlier releases stored still opens, and programs written against them still run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mtplx.bench.dry_run.shapes import read_shapes
from mtplx.bench.logs import compare
from mtplx.cli import main
from mtplx.engine.caching.disk import DiskStore
from mtplx.engine.drafting.cost_model import CostModel
from mtplx.forge import sources
from mtplx.forge.start import new_head
from mtplx.forge.work import Work
from mtplx.kernels.selection import Selection
from mtplx.learning.store import LearnedStore
from mtplx.models import converted
from mtplx.models.files import hub
from mtplx.models.files.packs import find_pack
from mtplx.settings.config_file import read_config
from mtplx.settings.schema import SETTINGS
from mtplx.training.examples import stored_in
from mtplx.training.teacher import Teacher
from mtplx.training.train import Trainer
from mtplx.types import OptionError
from tests.support.logits import draft_logits
from tests.support.models import load_stock
from tests.support.processes import cpu_environment
from tests.support.scripted import server_process

FROZEN = Path(__file__).parent / "frozen"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
EXPECTED_HEADS = json.loads((FROZEN / "expected-heads.json").read_text())


def drafted(model):
    """Some logits of the head's, and whether it drafts at all."""
    assert model.generate("Hello", generation_mode="mtp", max_tokens=20).stats.accepted
    return draft_logits(model)[:, :4].ravel().tolist()


def test_flags_and_variables_stay():
    for name, flags in EXPECTED["flags"].items():
        parameters = main.commands[name].params
        assert set(flags.split()) <= {f for p in parameters for f in p.opts + p.secondary_opts}
    assert EXPECTED["variables"].items() <= {s.variable: n for n, s in SETTINGS.items()}.items()


def test_a_users_program_runs_and_its_seed_gives_the_same_tokens(checkpoint):
    with server_process("--model", checkpoint(), "--disk-cache", "off") as server:
        command = [sys.executable, FROZEN / "program.py", checkpoint(), server.url]
        printed = subprocess.check_output(command, env=cpu_environment())
    assert json.loads(printed) == EXPECTED["tokens"]


def test_a_config_with_profiles():
    config = read_config(FROZEN / "config.toml")
    assert config.values == {"model": "smollm2-135m", "temperature": 0.4}
    for profile, stored in zip(config.profiles, EXPECTED["profiles"], strict=True):
        assert stored.items() <= json.loads(json.dumps(profile.to_dict())).items()


def test_a_profile_with_cost_tables():
    (profile,) = read_config(FROZEN / "config-cost-tables.toml").profiles
    assert (profile.matmul_rows, profile.reads_confidences) == ((2, 3), True)
    assert (profile.auto["speedup"], profile.mlx_lm["interleaved"]) == (2.1, False)
    costs = CostModel.from_profile(profile)
    assert [costs.of(rows) for rows in (1, 3, 4, 8, 9)] == pytest.approx([1, 1.1, 1.4, 1.5, 2.4])
    assert costs.of(4, 3, 2048) == pytest.approx((60 + 3 * 2.5) / 40)


def test_a_profile_that_names_a_drafter_and_a_pack_that_lists_it():
    (profile,) = read_config(FROZEN / "config-drafter.toml").profiles
    pack = find_pack(str(FROZEN / "pack-drafters"))
    assert profile.drafter == pack.drafters["dflash2"] == "someone/model-DFlash2"
    assert pack.file.drafters["dspark"].type == "draft-dspark"


def test_a_pack_that_says_which_machines_it_suits():
    file = find_pack(str(FROZEN / "pack-large")).file
    assert (file.weights_gb, file.mac_min_budget_gib, file.mac_needs_m3) == (68, 80, True)
    assert (file.splits, file.replaces_default) == (False, "qwen-3.8-27b")


def test_the_shapes_of_a_pack():
    shapes = read_shapes(find_pack(str(FROZEN / "pack-shapes")))
    assert (shapes.vocabulary_size, shapes.acceptance) == (248320, [0.979, 0.867, 0.776])
    assert [each.bits for each in (shapes.quantization, *shapes.overrides)] == [4, 8, 8]
    assert shapes.block_config("dspark").kind == "draft-dspark"


def test_a_profile_with_attention_forms_and_prefill_choices():
    (profile,) = read_config(FROZEN / "config-attention.toml").profiles
    selection = Selection.from_profile(profile)
    forms = [selection.attention_form(keys) for keys in (2000, 5000, 50_000)]
    assert forms == ["stock", "grouped", "kernel"]
    assert (selection.chunked_delta, selection.chunk_tokens) == (True, 2048)


def test_a_forged_pack(checkpoint, tmp_path):
    pack = shutil.copytree(FROZEN / "pack", tmp_path / "pack")
    (pack / "trunk").symlink_to(checkpoint())
    assert drafted(load_stock(pack)) == pytest.approx(EXPECTED["forged"], abs=0.02)


def test_a_pack_forged_from_a_published_head(checkpoint, tmp_path):
    """Its head has no draft vocabulary, and declares its wiring in its own metadata."""
    pack = shutil.copytree(FROZEN / "pack-continued", tmp_path / "pack")
    (pack / "trunk").symlink_to(checkpoint("qwen3_5"))
    model = load_stock(pack)
    assert model.loaded.head.vocabulary is None and model.loaded.head.module.wiring.hidden_first
    logits = draft_logits(model)[:, :4].ravel().tolist()
    assert logits == pytest.approx(EXPECTED_HEADS["continued"], abs=0.02)


def test_the_answers_of_an_unfinished_forge():
    folder = FROZEN / "pack/unfinished"
    assert Work(folder, json.loads((folder / "progress.json").read_text())["identity"], 0).spent
    (example,) = (stored.read() for stored in stored_in(folder))
    assert (example.states.shape, example.prompt_length) == ((7, 3, 64), 4)


def test_the_sources_and_schedule_of_an_unfinished_forge():
    work = Work(FROZEN / "unfinished-2", "frozen", 0)
    assert work.dropped == 3
    with pytest.raises(OptionError, match="budget in tokens"):
        work.check_is_timed()
    ((name, (passage,)),) = sources.load(work.sources)
    assert (name, passage.language, passage.title) == ("notes", "", "Tides")


def test_training_resumes_from_the_checkpoint_of_an_unfinished_forge(checkpoint):
    work = Work(FROZEN / "unfinished-checkpoint", "frozen", 0)
    assert work.trained_from == 7.5
    teacher = Teacher.of(load_stock(checkpoint()).loaded)
    examples = list(stored_in(FROZEN / "pack/unfinished"))
    trainer = Trainer(new_head(teacher, examples), teacher, examples, np.arange(16))
    saved = mx.load(str(work.checkpoint))
    trainer.restore(saved)
    assert all(mx.array_equal(array, saved[name]) for name, array in trainer.state().items())
    trainer.step(0.5)
    assert (trainer.steps, trainer.rows) == (2, 6)
    assert trainer.state().keys() == saved.keys(), "an optimizer began some of its state afresh"


def test_a_converted_head_whose_original_is_gone(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("MTPLX_CACHE", str(shutil.copytree(FROZEN / "cache", tmp_path / "cache")))
    assert converted.find("me/gone")
    model = load_stock(checkpoint("glm4_moe_lite"), head="me/gone")
    assert drafted(model) == pytest.approx(EXPECTED["converted"], abs=0.02)


def test_a_converted_head_with_fingerprints_of_its_original(checkpoint, tmp_path, monkeypatch):
    cache = shutil.copytree(FROZEN / "cache-fingerprints", tmp_path / "cache")
    monkeypatch.setenv("MTPLX_CACHE", str(cache))
    assert converted.find("me/original")
    model = load_stock(checkpoint("glm4_moe_lite"), head="me/original")
    assert drafted(model) == pytest.approx(EXPECTED_HEADS["converted"], abs=0.02)
    (tmp_path / "model.safetensors").write_text("another version")
    monkeypatch.setattr(hub, "cached_file", lambda name, file: tmp_path / file)
    assert not converted.find("me/original")


def test_a_cached_prompt(tmp_path):
    store = DiskStore(shutil.copytree(FROZEN / "cache/prefixes", tmp_path / "p"), "frozen", 2**20)
    assert store.read("a.entries")["0.0"].tolist() == [1.5, 2.5]


def test_a_log():
    (row,) = compare([FROZEN / "server.log"])
    assert EXPECTED["log"].items() <= row.items()


def test_a_log_of_json_lines():
    (row,) = compare([FROZEN / "server-json.log"])
    assert (row["requests"], row["tokens"], row["acceptance"]) == (1, 4, 0)
    assert row["configuration"].startswith("model='smollm2-135m' mode=auto")


def test_what_a_head_learnt(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "MTPLX_CACHE", str(shutil.copytree(FROZEN / "learned-cache", tmp_path / "c"))
    )
    learned = LearnedStore("tiny", "a frozen sample").load()
    parameters = {name: array.tolist() for name, array in learned.parameters.items()}
    assert parameters == {"fc.weight": [[1, 2], [3, 4]], "norm.weight": [0.5, 1.5]}
    assert learned.token_counts.tolist() == [0, 2, 5]
    assert (learned.version, learned.tokens_seen, learned.rejected) == (3, 30_000, 1)
    assert (learned.tokens_per_forward_before, learned.tokens_per_forward_after) == (1.95, 2.84)
