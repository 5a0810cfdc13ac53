"""The trainer's head is the head that we run."""

from pathlib import Path

import numpy as np
import pytest

from mtplx.forge.data import Example
from mtplx.models.checkpoint import read_header
from mtplx.models.packs import find_pack
from tests import tiny
from tests.conftest import load_stock
from tests.test_families import draft_logits, trunk_pass


def test_the_shipped_head_is_int8_with_qwens_names():
    shapes, metadata = read_header(Path(find_pack("smollm2-135m").head))
    qwens = {name for name in tiny.describe("qwen3_5")["shapes"] if name.startswith("mtp.")}
    assert {name for name in shapes if name.endswith(".weight")} == qwens
    assert shapes["mtp.fc.weight"] == [576, 2 * 576 * 8 // 32]
    assert (metadata["mtp_norm_encoding"], metadata["mtplx_head_format"]) == ("absolute", "1")


def test_unrolled_training_sees_what_drafting_sees(tmp_path):
    torch = pytest.importorskip("torch")
    from mtplx.forge.network import Network, Shape
    from mtplx.forge.train import make_batch

    model = load_stock(tiny.write(tmp_path, "llama"), quantize="none")
    (_, weights), _ = tiny.parts("llama")
    network = Network(Shape(tiny.WIDTH, 128, 4, 2, 32, 1e5, 1e-6))
    network.load_state_dict(
        {n[4:]: torch.tensor(w) for n, w in weights.items() if n.startswith("mtp.")}
    )
    hidden = np.array(trunk_pass(model, tiny.TOKENS, model.loaded.target.new_cache()).hidden)
    example = Example(np.array([*tiny.TOKENS, 0]), hidden, 6)
    batch, _ = make_batch([example, example], torch.tensor(weights["model.embed_tokens.weight"]))
    chain = [states[step - 3].detach().numpy() for step, states in enumerate(network(batch, 3))]
    assert np.abs(np.stack(chain) @ weights["lm_head.weight"].T - draft_logits(model)).max() < 1e-4
