"""The scripts in recipes/. Those that use PyTorch are tested only where it is installed."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mtplx.bench import workloads
from mtplx.forge.origin import NewHead
from mtplx.forge.start import empty_head
from mtplx.kernels.copies import favour_copies
from mtplx.training import copy_bonuses
from mtplx.training.examples import Example
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import make_batch
from recipes import export
from recipes.benchmark_subjects import asks_about_one, delete_files_on_benchmark_subjects
from tests.support import tiny
from tests.support.models import load_stock
from tests.support.trained_heads import distance


def chat(request, reply):
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{reply}<|im_end|>\n"


@pytest.mark.parametrize("prompt", workloads.CODE + workloads.PROSE)
def test_a_request_for_a_benchmark_prompt_is_left_out_in_any_turn(prompt):
    assert asks_about_one(chat("Hello", "Hi") + chat(prompt.upper(), "Well"))
    assert not asks_about_one(chat("Hello", prompt))


def test_a_source_file_that_names_a_benchmark_subject_is_deleted(tmp_path):
    (tmp_path / "maths").mkdir()
    (tmp_path / "maths/convert.py").write_text("def to_roman_numeral(n): ...")
    (tmp_path / "maths/gcd.py").write_text("def gcd(a, b): ...")
    delete_files_on_benchmark_subjects(tmp_path)
    assert [file.name for file in tmp_path.rglob("*.py")] == ["gcd.py"]


def test_an_exported_head_is_calibrated_as_a_forged_one_is(folder, tmp_path, monkeypatch):
    model = load_stock(folder, quantize="none")
    trained = empty_head(Teacher.of(model.loaded), kv_heads=2, mlp_width=64).module
    weights = dict(tree_flatten(trained.parameters()))
    weights["token_counts"] = mx.ones(model.loaded.vocabulary_size)
    summary = {"conversations": 1, "tokens": 9, "passes": 1, "minutes": 1, "machine": "a CPU"}
    summary["aux_layers"] = NewHead(model).aux_layers
    mx.save_safetensors(tmp_path / "head.safetensors", weights, {"summary": json.dumps(summary)})
    corrections = np.arange(len(trained.copy_bonuses))
    monkeypatch.setattr(copy_bonuses, "bonus_corrections", lambda candidates: corrections)

    prompts = {"held_out": [list(tiny.TOKENS[:12])], "sources": "nothing"}
    card = export.export(str(folder), prompts, tmp_path / "head.safetensors", tmp_path / "pack")

    stored = mx.load(str(tmp_path / "pack/mtp.safetensors"))["mtp.copy_bonuses"]
    expected = (np.array(trained.copy_bonuses) + corrections) * card.confidence_scale
    assert np.array(stored) == pytest.approx(expected, abs=0.02)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def folder(checkpoint):
    return checkpoint("llama")


@pytest.fixture
def target(torch, folder):
    from recipes.target import Target

    return Target(folder, torch.device("cpu"), torch.float32)


def test_the_torch_target_gives_the_hidden_states_that_forge_records(target, folder):
    model, prompt = load_stock(folder, quantize="none"), list(tiny.TOKENS[:12])
    (answer,) = export.greedy_answers(model, NewHead(model).aux_layers, [prompt])
    tokens = answer.tokens[:20].tolist()
    written = target.converse([tokens], len(tokens))
    assert distance(mx.array(written.states[0].numpy()), mx.array(answer.states[:20])) < 1e-3


def test_only_what_the_model_writes_in_a_reply_is_trained_on(target):
    request, reply = (
        target.tokenizer.encode(f"<|im_start|>{r}\n").ids for r in ("user", "assistant")
    )
    written = target.converse([request, reply], len(reply) + 1)
    assert written.is_reply.tolist() == [[False] * (len(reply) + 1), [False] * len(reply) + [True]]


def test_the_torch_head_drafts_as_the_exported_one(torch, target, folder):
    from recipes.head import Head

    torch.manual_seed(0)
    head, tokens, prompt_length = Head(target, kv_heads=2, mlp_width=96), list(tiny.TOKENS[:20]), 4
    for parameter in head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    written = target.converse([tokens], len(tokens))
    with torch.no_grad():
        steps = head(written.tokens[:, 1:], written.states[:, :-1], torch.arange(19)[None], 3)

    teacher = Teacher.of(load_stock(folder, quantize="none").loaded)
    weights = {name: mx.array(each.numpy()) for name, each in head.state_dict().items()}
    example = Example(np.array([*tokens, 0]), written.states[0].numpy(), prompt_length)
    exported = export.head_from(weights, teacher).unroll(
        make_batch([example], teacher.target.embed), 3
    )
    for step, (ours, theirs) in enumerate(zip(steps, exported, strict=True)):
        drafted = mx.array(ours[0, prompt_length - 1 + step :].numpy())
        assert distance(drafted, theirs[step:]) < 1e-4


def test_the_torch_copy_levels_are_the_served_ones(torch):
    from recipes.head import copy_levels

    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 9, 1, 2, 3, 4, 5, 6, 7, 8, 2]
    levels = copy_levels(torch.tensor([tokens]), torch.tensor([tokens]), 10)[0]
    for end in range(1, len(tokens) + 1):
        context = mx.array(tokens[:end])
        served = favour_copies(mx.zeros((1, 10)), mx.arange(10), context, mx.arange(8), 10)
        assert levels[end - 1].tolist() == served[0].tolist()
