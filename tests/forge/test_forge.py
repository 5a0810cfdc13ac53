"""Forging: the trainer's head is the head that we run, and a job survives being stopped."""

import functools
import hashlib
import itertools
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mtplx
from mtplx.files import locked
from mtplx.forge import job
from mtplx.forge.start import new_head
from mtplx.kernels import copies
from mtplx.models.files.packs import find_pack
from mtplx.training import evaluate, train
from mtplx.training.copy_bonuses import refit_copy_bonuses
from mtplx.training.examples import Example, stored_in
from mtplx.training.head import finished, trainable_copy
from mtplx.training.operations import TrainingOps
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import copy_levels, make_batch, with_dropout
from tests.support import tiny
from tests.support.scripted import server_process

PROMPTS = [f"{word} {number}" for word in ("Count from", "Why", "def f") for number in range(20)]


def tick(patch):
    """Time passes each time that it is read, so a job does the same work on any machine."""
    clock = SimpleNamespace(monotonic=itertools.count(0, 0.05).__next__)
    for name in ("job", "work", "start"):
        patch.setattr(f"mtplx.forge.{name}.time", clock)
    patch.setattr("mtplx.forge.answers.MIN_BATCH", 16)
    patch.setattr("mtplx.forge.answers.MAX_BATCH", 16)
    patch.setattr("mtplx.forge.answers.ANSWER_TOKENS", 40)
    patch.setattr("mtplx.forge.sources.default_sources", list)
    patch.setattr(job, "SAVE_SECONDS", 2)
    patch.setattr(train, "Recipe", functools.partial(train.Recipe, batch_tokens=400))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    (config, weights), _ = tiny.parts("llama")
    tiny.make_agreeable("llama", weights, None)
    headless = {name: w for name, w in weights.items() if not name.startswith("mtp.")}
    folder = tiny.save_tokenizer(tiny.save(tmp_path_factory.mktemp("target"), config, headless))
    return folder


@pytest.fixture(scope="module")
def forged(target, tmp_path_factory):
    out = tmp_path_factory.mktemp("forged")
    own = [job.Prompt("own", text) for text in PROMPTS]
    with pytest.MonkeyPatch.context() as patch:
        tick(patch)
        card = job.forge(mtplx.load(target).load_config, out, 0.3, own, True, lambda *_: None)
    return out, card


def first_draft_acceptance(model):
    options = {"generation_mode": "mtp", "depth": 1, "max_tokens": 40}
    replies = [model.generate(f"Unseen {n}", **options).stats for n in range(6)]
    return sum(replies, mtplx.Stats()).acceptance


def test_forge_is_stopped_twice_resumed_and_served(cli, target, tmp_path, monkeypatch):
    tick(monkeypatch)
    out, say, said = tmp_path / "pack", job.ForgeRun._report_progress, []
    command = ["forge", "--model", target, "--out", out, "--minutes", 0.35, "--json"]

    def interrupt_at(word, count):
        def interrupting(self, what):
            said.append(what)
            if sum(line.startswith(word) for line in said) == count:
                raise KeyboardInterrupt
            say(self, what)

        monkeypatch.setattr(job.ForgeRun, "_report_progress", interrupting)

    interrupt_at("Answering", 3)
    assert "same command again" in cli(*command, code=1).stderr
    shards = {path: path.stat().st_mtime_ns for path in out.glob("unfinished/shard-*/*")}
    interrupt_at("Training", 1)
    cli(*command, code=1)
    assert shards and all(path.stat().st_mtime_ns == at for path, at in shards.items())
    assert not (out / "pack.toml").exists()
    steps = mx.load(str(out / "unfinished/checkpoint.safetensors"))["counts"][0].item()
    said.clear()
    interrupt_at("Never", 1)
    card = json.loads(cli(*command).stdout)
    assert not any(line.startswith(("Answering", "Fitting")) for line in said)
    assert int(said[0].split()[2].rstrip(":")) > steps > 0
    assert 0.3 < card["minutes"] <= 0.35
    assert sorted(path.name for path in out.iterdir()) == [
        "README.md",
        "mtp.safetensors",
        "pack.toml",
    ]

    body = {"messages": [{"role": "user", "content": "Unseen"}], "max_tokens": 40}
    with (
        server_process("--model", out) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        drafted, plain = (
            client.post("/v1/chat/completions", json=body | {"speculative": how}).json()
            for how in ({"mode": "mtp", "depth": 3}, {"mode": "ar"})
        )
    assert drafted["choices"] == plain["choices"]
    assert drafted["timings"]["draft_n_accepted"] > 5
    weights, metadata = mx.load(str(out / "mtp.safetensors"), return_metadata=True)
    weights["mtp.copy_bonuses"] *= 0  # they would help any head with this model's loops
    untrained = {n: mx.array(tiny.tensor(n, w.shape)) for n, w in weights.items() if "scales" in n}
    shares = []
    for tensors in (weights, weights | untrained):
        file = tmp_path / f"{len(shares)}.safetensors"
        mx.save_safetensors(str(file), tensors, metadata)
        shares.append(first_draft_acceptance(mtplx.load(out, head=file)))
    assert shares[0] > max(0.4, 3 * shares[1])


def test_more_minutes_add_answers_and_go_on_from_the_trained_head(
    cli, target, forged, tmp_path, monkeypatch
):
    tick(monkeypatch)
    monkeypatch.setattr(job, "fit_input_matrices", None)
    out, before = shutil.copytree(forged[0], tmp_path / "pack"), forged[1]
    (file := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    paths = "--model", target, "--out", out, "--prompts", file
    card = json.loads(cli("forge", *paths, "--minutes", 0.45, "--force", "--json").stdout)
    assert card["tokens"] > 1.2 * before.tokens
    assert card["passes"] * card["tokens"] > 1.2 * before.passes * before.tokens
    assert 0.4 < card["minutes"] <= 0.45


def test_a_budget_in_tokens_gives_one_head_however_the_job_is_divided(
    cli, target, tmp_path, monkeypatch
):
    tick(monkeypatch)
    (notes := tmp_path / "notes").mkdir()
    (notes / "tides.md").write_text("# Tides\n\nThe sea rises twice a day because of the moon.")

    def forge(out, *more, code=0, source=notes):
        paths = "--model", target, "--source", source, "--out", tmp_path / out
        return cli("forge", *paths, "--force", "--keep-work", "--json", *more, code=code)

    budget = "--tokens", 400, "--epochs", 3
    whole = json.loads(forge("whole", *budget).stdout)
    assert 400 <= whole["tokens"] < 440 and 3 <= whole["passes"] < 4.5
    assert whole["prompts"].endswith("1 paragraphs and 0 functions (notes)")

    monkeypatch.setattr("mtplx.forge.answers.MIN_BATCH", 7)
    monkeypatch.setattr("mtplx.forge.answers.MAX_BATCH", 7)
    first = json.loads(forge("parts", "--tokens", 100, "--epochs", 1).stdout)
    (notes / "tides.md").unlink()
    assert "budget in tokens" in forge("parts", code=1).stderr
    assert "other sources" in forge("parts", *budget, source=target, code=1).stderr
    stopped = json.loads(forge("parts", "--tokens", 400, "--train-now", "--epochs", 1).stdout)
    assert first["tokens"] <= stopped["tokens"] < 400
    save = job.ForgeRun._save_and_report

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "SAVE_SECONDS", 0.17)
        patch.setattr(job.ForgeRun, "_save_and_report", save_and_interrupt)
        forge("parts", *budget, code=1)
    monkeypatch.setattr(job, "fit_input_matrices", None)
    forge("parts", *budget)
    heads = [mx.load(str(tmp_path / out / "mtp.safetensors")) for out in ("whole", "parts")]
    assert all(mx.array_equal(tensor, heads[1][name]) for name, tensor in heads[0].items())


def test_a_job_of_format_1_is_resumed(cli, target, forged, tmp_path, monkeypatch):
    tick(monkeypatch)
    out = shutil.copytree(forged[0], tmp_path / "pack")
    files = mtplx.load(target).load_config.files
    made_from = files.checkpoint.revision, files.quantization, PROMPTS
    old = json.loads(
        (Path(__file__).parents[1] / "frozen/pack/unfinished/progress.json").read_text()
    )
    old["identity"] = hashlib.sha256(repr(made_from).encode()).hexdigest()
    (out / "unfinished/progress.json").write_text(json.dumps(old))
    (file := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    paths = "--model", target, "--out", out, "--prompts", file
    more = "--tokens", forged[1].tokens + 1, "--epochs", 0.01, "--force", "--json"
    assert json.loads(cli("forge", *paths, *more).stdout)["answers"] == forged[1].answers + 1


def test_the_model_card_counts_the_same_rounds_as_the_engine(forged):
    """So training and drafting agree on auxiliary states, copy levels and the vocabulary."""
    out, card = forged
    model, stored = mtplx.load(out), list(stored_in(out / "unfinished"))
    held_out = max((each for each in stored if each.held_out), key=lambda each: each.rows)
    plain = finished(trainable_copy(model.loaded, model.files, low_rank=False))
    (drafts,) = evaluate.draft(
        plain, Teacher.of(model.loaded), [held_out], model.loaded.head.vocabulary
    )
    expected = [
        1 + sum(drafts.is_correct[at] for at in chain) for chain in evaluate._rounds(drafts)
    ]
    prompt = held_out.tokens[: held_out.prompt_length].tolist()
    pieces = model.stream(prompt, generation_mode="mtp", depth=3, max_tokens=held_out.rows + 1)
    assert [len(piece.tokens) for piece in pieces][1 : len(expected)] == expected[:-1]
    assert {1, 4} <= set(expected)
    assert f"{card.acceptance['int4'].by_depth[0]:.1%}" in (out / "README.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are for Linux")
def test_the_cpu_kernels_give_the_same_gradients_as_stock_mlx(forged, llama):
    examples = list(stored_in(forged[0] / "unfinished"))[:3]
    batch = make_batch([e.read() for e in examples], llama.loaded.target.embed)

    def gradients(ops):
        head = new_head(Teacher(llama.loaded.target, ops), examples)
        head.module.apply(lambda w: w + 0.05 * mx.random.normal(w.shape, key=mx.random.key(w.size)))

        def loss(parameters):
            head.module.update(parameters)
            return sum((x * batch.target_states).sum() for x in head.unroll(batch, 2))

        return dict(tree_flatten(mx.grad(loss)(head.module.trainable_parameters())))

    ours, stock = gradients(Teacher.of(llama.loaded).operations), gradients(TrainingOps())
    for name in stock.keys() - {"copy_bonuses"}:
        assert mx.abs(ours[name] - stock[name]).max() < 0.01 * mx.abs(stock[name]).max(), name


def test_dropout_hides_input_states_and_leaves_what_is_predicted():
    example = Example(np.arange(101), np.ones((100, 3, 64), np.float16), prompt_length=2)
    batch = with_dropout(make_batch([example], lambda ids: mx.ones((len(ids), 64))), 0.25, seed=0)
    inputs = np.stack([batch.answers.hidden, *batch.answers.aux_states])
    assert inputs.mean((1, 2)) == pytest.approx([0.75] * 3, abs=0.02)
    assert (inputs[0] != inputs[1]).any()
    assert batch.target_states.all() and batch.answers.embedded.all()


def test_training_and_drafting_give_the_same_copy_levels():
    tokens, ids = np.random.RandomState(0).randint(0, 3, 60) ** 2, np.arange(6)
    levels = copy_levels(Example(tokens[1:], None, 1, history=tokens[:1]), ids)
    for row, own in enumerate(levels):
        arrays = mx.zeros((1, 6)), mx.array(ids), mx.array(tokens[: row + 3]), mx.arange(8.0)
        assert copies.favour_copies(*arrays, 6).tolist() == [own.tolist()]


def test_bonuses_that_harm_held_out_answers_are_fitted_again(forged):
    model, stored = mtplx.load(forged[0]), list(stored_in(forged[0] / "unfinished"))
    head = finished(trainable_copy(model.loaded, model.files, low_rank=False))
    held_out = [each for each in stored if each.held_out]
    arguments = head, Teacher.of(model.loaded), held_out, model.loaded.head.vocabulary

    def accepted():
        return evaluate.acceptance(evaluate.draft(*arguments)).by_depth[0]

    as_forged = accepted()
    head.module.copy_bonuses += mx.array([0.0] + [8.0] * (copies.LEVELS - 1))
    harmed = accepted()
    refit_copy_bonuses(*arguments)
    assert harmed + 0.3 < accepted() == pytest.approx(as_forged, abs=0.03)


def test_calibration_finds_the_scale_of_overconfident_logits():
    random = np.random.default_rng(0)
    best = -np.sort(-2 * random.normal(size=(3, 6000, 10)))
    chance = np.exp(best[..., 0]) / np.exp(best).sum(-1)
    drafts = evaluate.DraftResults(random.random(chance.shape) < chance, 2 * best, None)
    assert evaluate.calibrate([drafts]) == pytest.approx(0.5, rel=0.1)


def test_what_cannot_work_is_refused_before_the_long_part(
    cli, target, forged, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("mtplx.forge.answers.DataGenerator.step", None)
    out, file = tmp_path / "out", tmp_path / "prompts.txt"

    def refusal(*more, model=target, out=out):
        return cli("forge", "--model", model, "--out", out, *more, code=1).stderr

    file.write_text("\n \n")
    assert "has no prompts" in refusal("--prompts", file)
    file.write_text("same\nsame\n")
    assert "two different prompts" in refusal("--prompts", file)
    assert ") is not one" in refusal(model=checkpoint("gemma4"))
    assert "must be a folder" in refusal("--source", file)
    assert "not both" in refusal("--source", tmp_path, "--prompts", file)
    assert "no paragraphs or functions" in refusal("--source", tmp_path)
    assert "cannot be combined" in refusal("--minutes", 1, "--tokens", 5)
    assert "--epochs needs" in refusal("--epochs", 2)
    assert "too few answers" in refusal("--train-now")
    assert "is a file" in refusal(out=file)
    assert "holds a model" in refusal("--force", out=target)
    before = (forged[0] / "mtp.safetensors").read_bytes()
    assert "--force" in refusal(out=forged[0])
    assert "other prompts" in refusal("--force", out=forged[0])
    assert (forged[0] / "mtp.safetensors").read_bytes() == before
    with locked(out / "unfinished/progress.json"):
        assert "Another" in refusal()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    assert "0.0 GB free" in refusal()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
def test_each_dense_family_can_be_forged_in_bfloat16_as_on_a_mac(
    cli, tmp_path, monkeypatch, family
):
    import importlib

    tick(monkeypatch)
    monkeypatch.setattr(train, "Recipe", functools.partial(train.Recipe, batch_tokens=30))
    monkeypatch.setenv("MTPLX_KERNELS", "off")
    (tmp_path / "prompts.txt").write_text("a\nb\nc")
    config = tiny.describe("llama")["config"] | {"model_type": family, "head_dim": 16}
    module = importlib.import_module(f"mlx_lm.models.{family.replace('mistral', 'llama')}")
    weights = dict(tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()))
    folder = tiny.save_tokenizer(tiny.save(tmp_path / "model", config, weights, mx.bfloat16))
    paths = "--model", folder, "--out", tmp_path / "pack", "--prompts", tmp_path / "prompts.txt"
    cli("forge", *paths, "--minutes", 0.03)
    model = mtplx.load(tmp_path / "pack", max_tokens=12)
    drafted = model.generate("Hello", generation_mode="mtp")
    assert drafted.stats.drafted and drafted.tokens == model.generate("Hello", depth=0).tokens


@pytest.mark.parametrize("name", ["smollm2-135m", "smollm2-360m"])
def test_shipped_heads_are_small_and_int8(name):
    path = Path(find_pack(name).head)
    assert path.stat().st_size < 15e6
    tensors = mx.load(str(path))
    assert tensors["mtp.fc.weight"].shape[1] * 4 == 2 * tensors["mtp.fc.weight"].shape[0]
