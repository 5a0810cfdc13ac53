"""Every setting, in one table for flags, variables, the config file, requests and Python."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mtplx.files import place_of, suggestion
from mtplx.settings import parsers as v
from mtplx.types import MAX_DEPTH, MAX_DRAFTS, ConfigError, OptionError

Values = dict[str, Any]  # parsed, by setting name; what is unset is absent


class Setting(NamedTuple):
    parse: v.Parser
    metavar: str  # empty for a switch
    help: str
    variable: str | None = None
    alias: str | None = None  # a second flag
    repeats: bool = False


_SHARE = v.number(0, 1)
_PENALTY = v.number(-2, 2)

# fmt: off
LOADING = {
    "model": Setting(v.text, "NAME", "Pack, Hub id or folder.", "MTPLX_MODEL"),
    "head": Setting(v.text, "NAME", "A head or drafting model kept apart: Hub id or folder."),
    "quantize": Setting(v.choice("8", "4", "none"), "8|4|none", "For weights not quantized yet."),
    "kv_bits": Setting(v.choice("8", "4"), "8|4", "Quantize the cache of full-attention layers."),
    "context_window": Setting(v.integer(2), "TOKENS", "Most tokens of prompt and reply together."),
    "memory_budget": Setting(v.number(0.01), "GB", "Most memory for weights and all caches."),
    "spec_pin": Setting(v.switch, "",
        "On Metal, a matmul whose rows do not depend on the row count (on).", "SPEC_PIN"),
    "wire_memory": Setting(v.switch, "", "On a Mac, keep the model from being paged out."),
    "trust_remote_code": Setting(v.switch, "", "Run Python code from the model's repository."),
}
DRAFTING = {
    "generation_mode": Setting(v.choice("ar", "mtp", "auto"), "ar|mtp|auto",
        "No drafts; the head at the tuned depth; or every drafter, steered live (the default)."),
    "depth": Setting(v.also("-1", None, v.integer(0)), "N",
        "Drafts a round, in place of the tuned depth. 0 is plain decoding.", "DRAFT"),
    "experimental": Setting(v.switch, "", f"Allow depths above the pack's cap, up to {MAX_DEPTH}."),
    "spec_type": Setting(v.several(v.spec_type), "LIST",
        f"Drafters: {', '.join(v.SPEC_TYPES)}.", "LLAMA_ARG_SPEC_TYPE"),
    "speculative_ngram": Setting(v.switch, "", "Also draft from the context."),
    "spec_draft_n_max": Setting(v.integer(0, MAX_DRAFTS), "N",
        "Most drafts a round; not held to the pack's cap.", "LLAMA_ARG_SPEC_DRAFT_N_MAX",
        "--draft-max"),
    "spec_draft_n_min": Setting(v.integer(0, MAX_DRAFTS), "N",
        "Discard a draft shorter than this.", "LLAMA_ARG_SPEC_DRAFT_N_MIN"),
    "spec_draft_p_min": Setting(_SHARE, "P",
        "Stop drafting below this confidence.", "LLAMA_ARG_SPEC_DRAFT_P_MIN"),
    "spec_draft_sampling": Setting(v.choice("coupled", "greedy", "probabilistic"),
        "coupled|greedy|probabilistic", "How drafts are drawn and verified.",
        "LLAMA_ARG_SPEC_DRAFT_SAMPLING"),
    "greedy_max_context": Setting(v.also("off", 0, v.integer(0)), "TOKENS",
        "Past this prompt length, greedy drafts become coupled.", "MTPLX_GREEDY_TRIO_MAX_CONTEXT"),
    "draft_vocab": Setting(v.also("off", 0, v.integer(0)), "N|off",
        "Draft from the first N tokens, the special ones and the context's."),
    "draft_grammar": Setting(v.grammar("gbnf"), "FILE", "GBNF for drafts only.", "GRAMMAR"),
}
SAMPLING = {
    "max_tokens": Setting(v.integer(1), "N", "Most tokens in a reply."),
    "temperature": Setting(v.number(0, 100), "T", "0 is greedy."),
    "top_p": Setting(_SHARE, "P", "Sample from the likeliest tokens that add up to this."),
    "top_k": Setting(v.also("-1", 0, v.integer(0, 2**31 - 1)), "K", "Sample from this many."),
    "min_p": Setting(_SHARE, "P", "Drop tokens below this share of the best one's probability."),
    "seed": Setting(v.integer(-(2**63), 2**64 - 1), "N", "The same seed gives the same text."),
}
STEERING = {
    "stop": Setting(v.stop_strings, "TEXT", "End the reply here. May be repeated.", repeats=True),
    "ignore_eos": Setting(v.switch, "", "Go on past the end token."),
    "repetition_penalty": Setting(v.number(0.01, 10), "X", "For the last 64 tokens; 1 is none."),
    "presence_penalty": Setting(_PENALTY, "X", "Taken from tokens that the reply has used."),
    "frequency_penalty": Setting(_PENALTY, "X", "The same, once for each use."),
    "logit_bias": Setting(v.logit_bias, "TOKEN=BIAS", "May be repeated.", repeats=True),
    "logprobs": Setting(v.integer(0, 20), "N", "Report log probabilities, with N alternatives."),
    "reasoning_budget": Setting(v.integer(-1), "TOKENS",
        "Most thinking tokens; -1 is unlimited.", "LLAMA_ARG_THINK_BUDGET"),
    "cache_prompt": Setting(v.switch, "", "Reuse what earlier prompts share with this one."),
    "grammar": Setting(v.grammar("gbnf"), "FILE", "Constrain the output with GBNF."),
    "json_schema": Setting(v.grammar("json_schema"), "FILE", "Constrain the output to a schema."),
}
# fmt: on
GENERATION = DRAFTING | SAMPLING | STEERING
SETTINGS = LOADING | GENERATION


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_one(label: str, parser: v.Parser, value: Any) -> Any:
    try:
        return None if value is None or value == () else parser(value)
    except ValueError as error:
        raise OptionError(f"{label} {error}") from None


def parse(
    given: Mapping[str, Any],
    known: Mapping[str, Setting] = SETTINGS,
    label: Callable[[str], str] = str,
) -> Values:
    """Check values. `label` says how the user spelt each setting, for messages."""
    parsed = {}
    for name, value in given.items():
        if name not in known:
            raise OptionError(f"{label(name)} is not a setting here.{suggestion(name, known)}")
        parsed[name] = parse_one(label(name), known[name].parse, value)
    return {name: value for name, value in parsed.items() if value is not None}


def from_variables() -> Values:
    given = {n: os.environ.get(s.variable or "", "").strip() or None for n, s in SETTINGS.items()}
    return parse(given, label=lambda name: str(SETTINGS[name].variable))


def from_config(table: Mapping[str, Any], path: Path) -> Values:
    """Files that the config names are looked for beside it."""
    parsed: Values = {}
    for name, value in table.items():
        if name in SETTINGS and SETTINGS[name].metavar == "FILE" and isinstance(value, str):
            value = path.parent / Path(value).expanduser()
        try:
            parsed |= parse({name: value})
        except OptionError as error:
            raise ConfigError(f"{place_of(name, path)}: {error}") from None
    return parsed


def override(lower: Values, higher: Values) -> Values:
    """`higher` wins, also over settings of another name that would undo it."""
    undone = set()
    if higher.keys() & {"depth", "spec_draft_n_max"}:
        undone |= {"depth", "spec_draft_n_max"}
    if higher.keys() & {"grammar", "json_schema"}:
        undone |= {"grammar", "json_schema"}
    off = {"generation_mode": "ar", "depth": 0, "spec_draft_n_max": 0, "spec_type": ("none",)}
    if higher.keys() & off.keys() or higher.get("speculative_ngram"):
        undone |= {name for name, value in off.items() if lower.get(name) == value}
    if higher.get("generation_mode") == "mtp" and lower.get("spec_type") == ("ngram",):
        undone.add("spec_type")
    if "spec_type" in higher:
        undone.add("speculative_ngram")
    if "model" in higher and lower.get("model", higher["model"]) != higher["model"]:
        undone.add("head")
    return {name: value for name, value in lower.items() if name not in undone} | higher
