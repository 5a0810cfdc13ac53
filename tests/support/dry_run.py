"""A small model to count, for the dry run's tests."""

import json

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "quantization": {"bits": 4, "group_size": 64},
}


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def four_bit_bytes(elements):
    """Half a byte for each, and a 16-bit scale and bias for each 64."""
    return elements // 2 + elements // 64 * 4
