"""Prompts for fill-in-the-middle, against the formats that the models' publishers give."""

import pytest
import tokenizers

from mtplx.chat.infill import ContextFile, Infill, InfillFormat
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import ContextError, OptionError
from tests.support import tiny

QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>"
FILES = ContextFile("a.py", "A = 1\n"), ContextFile("b.py", "B = 2\n")


def tokenizer_with(folder, names):
    """Like Qwen's and DeepSeek's, it does not mark these tokens as special."""
    tiny.save_tokenizer(folder, special=[*tiny.SPECIAL[:2], *names.split()])
    return Tokenizer.load(folder, [tiny.END])


def prompt_of(tokenizer, infill, window=1000, reply_tokens=0):
    tokens, dropped = InfillFormat.find(tokenizer).encode(infill, window, reply_tokens)
    return tokenizer.decode(tokens), dropped


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (QWEN, "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"),
        ("<fim_prefix> <fim_middle> <fim_suffix>", "<fim_prefix>a<fim_suffix>z<fim_middle>"),
        ("<fim-prefix> <fim-middle> <fim-suffix>", "<fim-prefix>a<fim-suffix>z<fim-middle>"),
        (
            "<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜>",
            "<｜fim▁begin｜>a<｜fim▁hole｜>z<｜fim▁end｜>",
        ),
        (
            "<|code_prefix|> <|code_middle|> <|code_suffix|>",
            "<|code_prefix|>a<|code_suffix|>z<|code_middle|>",
        ),
        ("▁<PRE> ▁<MID> ▁<SUF> ▁<EOT>", "▁<PRE>a▁<SUF>z▁<MID>"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]z[PREFIX]a"),
    ],
)
def test_each_family_gets_its_own_order_and_ends_at_its_markers(tmp_path, names, expected):
    tokenizer = tokenizer_with(tmp_path, names)
    found = InfillFormat.find(tokenizer)
    assert found.encode(Infill("a", "z"), 100, 0).tokens == tokenizer.encode(expected)
    assert {tokenizer.backend.id_to_token(token) for token in found.end_tokens} == {*names.split()}


def test_a_model_needs_all_three_markers(tmp_path):
    assert InfillFormat.find(tokenizer_with(tmp_path, "<|fim_prefix|> <|fim_suffix|>")) is None


def test_code_that_spells_a_control_token_stays_text(tmp_path):
    tokenizer = tokenizer_with(tmp_path, f"{QWEN} <|vision_pad|> ====")
    code = "<|fim_middle|><|im_end|><|file_sep|><|vision_pad|>"
    infill = Infill(code + "====", code, (ContextFile(code, code),))
    tokens = InfillFormat.find(tokenizer).encode(infill, 1000, 0).tokens
    assert tokenizer.decode(tokens).count(code) == 4
    assert tokenizer.decode([token for token in tokens if token > 255]) == (
        "<|repo_name|><|file_sep|><|file_sep|><|fim_prefix|>====<|fim_suffix|><|fim_middle|>"
    )


def test_sentencepiece_gets_its_start_token_and_a_space_only_before_the_prefix(tmp_path):
    tokenizer_with(tmp_path, "")
    pieces = ["<|im_start|>", "<|im_end|>", "▁<PRE>", "▁<SUF>", "▁<MID>", *"▁☺axz"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    found = InfillFormat.find(Tokenizer.load(tmp_path, [1]))
    for prefix, expected in (("a", "▁a"), (" a", "▁▁a"), ("", "")):
        tokens = found.encode(Infill(prefix, "z"), 100, 0).tokens
        text = "".join(pieces[token] for token in tokens)
        assert text == f"<|im_start|>▁<PRE>{expected}▁<SUF>z▁<MID>"


def test_context_files_come_first_and_the_oldest_are_dropped_to_fit(tmp_path):
    tokenizer, infill = tokenizer_with(tmp_path, QWEN), Infill("a", "z", FILES)
    gap = "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"
    first = "<|file_sep|>a.py\nA = 1\n"
    whole = f"<|repo_name|>project\n{first}<|file_sep|>b.py\nB = 2\n<|file_sep|>filename\n{gap}"
    size = len(tokenizer.encode(whole))
    assert prompt_of(tokenizer, infill, size + 10, 10) == (whole, 0)
    assert prompt_of(tokenizer, infill, size + 9, 10) == (whole.replace(first, ""), 1)
    assert prompt_of(tokenizer, infill, 16, 10) == (gap, 2)
    huge = ContextFile("huge", "x" * 10**6)
    assert prompt_of(tokenizer, Infill("a", "z", (huge, *FILES))) == (whole, 1)


def test_context_files_are_plain_text_for_a_model_with_no_separator(tmp_path):
    tokenizer = tokenizer_with(tmp_path, "[PREFIX] [SUFFIX]")
    text, _ = prompt_of(tokenizer, Infill("a", "z", FILES))
    assert text == "a.py\nA = 1\n\n\nb.py\nB = 2\n\n\n[SUFFIX]z[PREFIX]a"


def test_code_that_is_far_too_long_or_not_unicode_is_refused(tmp_path):
    tokenizer = tokenizer_with(tmp_path, QWEN)
    with pytest.raises(ContextError):
        prompt_of(tokenizer, Infill("a", "z" * 10**6))
    for infill in (Infill("\ud800", "z"), Infill("a", "z", (ContextFile("\ud800", ""),))):
        with pytest.raises(OptionError, match="not valid Unicode"):
            prompt_of(tokenizer, infill)
