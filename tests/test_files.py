"""Files as people save them, and the parsers that read them, under any input."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtplx
from mtplx.bench.logs import compare
from mtplx.models.files.packs import find_pack
from mtplx.settings import schema as options
from mtplx.settings.config_file import read_config
from mtplx.tuning.prompts import read_prompts
from tests.support.fuzzing import mangled, seeded

LLAMA_LOG = "eval time = 200.00 ms / 10 tokens\ndraft acceptance = 0.50 ( 4 accepted / 8 generated), mean len = 2.00\n"


def replies(llama, **given):
    return llama.generate("Hello", max_tokens=30, **given).text


# For each kind: a file's name, its text, how to read it, and what that must give.
KINDS = {
    "config": (
        "config.toml", 'top_k = 5\nstop = ["é"]\n',
        lambda path, _: read_config(path).values, {"top_k": 5, "stop": ("é",)},
    ),
    "pack": (
        "pack.toml", 'trunk = "a/b"\nmtp_depth_max = 2\n[sampling]\ntop_k = 5\n',
        lambda path, _: find_pack(str(path.parent)).file.model_dump(exclude_unset=True),
        {"trunk": "a/b", "mtp_depth_max": 2, "sampling": {"top_k": 5}},
    ),
    "prompts": (
        "prompts.txt", "Où?\nWhy?\n",
        lambda path, _: [p.content for p in read_prompts(path)], ["Où?", "Why?"],
    ),
    "conversations": (
        "prompts.jsonl", '{"prompt": "Où?"}\n{"messages": [{"role": "user", "content": "Why?"}]}\n',
        lambda path, _: [p.content for p in read_prompts(path)],
        ["Où?", [{"role": "user", "content": "Why?"}]],
    ),
    "grammar": (
        "reply.gbnf", '# a comment\nroot ::= "é" end\nend ::= "!"\n',
        lambda path, llama: replies(llama, grammar=path), "é!",
    ),
    "schema": (
        "schema.json", '{\n"const": "é"\n}\n',
        lambda path, llama: json.loads(replies(llama, json_schema=path)), "é",
    ),
    "log": (
        "llama.log", LLAMA_LOG,
        lambda path, _: [(row["tok_s"], row["acceptance"]) for row in compare([path])], [(50, 0.5)],
    ),
}  # fmt: skip
FORMS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def write(tmp_path, name, data):
    path = tmp_path / "Mes modèles (2)" / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, llama, kind, form):
    name, text, read, expected = KINDS[kind]
    assert read(write(tmp_path, name, FORMS[form](text)), llama) == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("config", 'Top-K = "5"\nSTOP = "é"'),
        ("pack", 'TRUNK = "a/b"\nmtp-depth-max = "2"\n[Sampling]\nTop_K = "5"'),
        ("conversations", '{"Prompt": "Où?"}\n{"MESSAGES": [{"Role": "User", "Content": "Why?"}]}'),
        ("conversations", '[\n "Où?",\n [{"role": "user", "content": "Why?"}]\n]'),
    ],
)
def test_letter_case_quoted_numbers_and_layout_do_not_matter(tmp_path, kind, text):
    name, _, read, expected = KINDS[kind]
    assert read(write(tmp_path, name, text.encode()), None) == expected


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        ("config", b"seed = 1\nTemperture = 1", "line 2: temperture .* Did you mean temperature"),
        ("config", b'\ntop_p = "0,9"', "line 2: top_p must be a number"),
        ("config", b"top_k = 1\nTop-K = 2", "sets top_k twice"),
        ("config", b"\n\nmodel = smollm2", "line 3"),
        ("pack", b'trunk = "a/b"\n[sampling]\ntopp = 1', "line 3: .* Did you mean top_p"),
        ("pack", b'trunk = "a/b"\nmtp_depth_max = 9', "line 2: mtp_depth_max"),
        ("prompts", "Why?\nOù?".encode("cp1252"), "line 2, is not UTF-8"),
        ("prompts", "Why?".encode("utf-16-le"), "line 1, holds a zero byte"),
        ("conversations", b'"a"\n{"promt": "b"}', "line 2 .* Did you mean prompt"),
        ("conversations", b'"a"\n[{"role": "user", "text": "b"}]', 'line 2: message 1 needs a "content"'),
        ("conversations", b'"a"\n[{"role": "User.", "content": "b"}]', "line 2: .* Did you mean user"),
        ("schema", b'{\n"type": "string",\n}', "line 3"),
        ("grammar", b'root ::= "a"\nb ::= (', "is not valid"),
        ("log", b"nothing", "no finished requests"),
    ],
)  # fmt: skip
def test_what_is_unclear_names_the_file_the_line_and_the_cause(tmp_path, llama, kind, data, cause):
    name, _, read, _ = KINDS[kind]
    with pytest.raises(mtplx.MtplxError, match=f"{name}.*{cause}"):
        read(write(tmp_path, name, data), llama)


@seeded
@given(st.sampled_from(["conversations", "config", "pack"]), st.data())
def test_any_prompt_config_or_pack_file_is_read_or_refused(tmp_path_factory, llama, kind, data):
    name, text, read, _ = KINDS[kind]
    path = write(tmp_path_factory.getbasetemp(), name, data.draw(mangled(text)).encode())
    try:
        found = read(path, None)
        if kind == "conversations":
            assert found and all(map(llama.encode, found))
        elif kind == "config":
            assert found.keys() <= options.SETTINGS.keys()
    except mtplx.MtplxError as error:
        assert name in str(error) or "Unicode" in str(error)
