"""Settings, the tuned profile and the pack, resolved into one generation's options."""

from dataclasses import fields

from mtplx.engine.grammar import translate
from mtplx.models.loader import ModelFiles
from mtplx.settings.config_file import Profile
from mtplx.settings.schema import Values
from mtplx.types import (
    DFLASH,
    FORCED,
    GREEDY_FENCE,
    MAX_DEPTH,
    MAX_DRAFTS,
    MTP,
    NGRAM,
    SIMPLE,
    OptionError,
    Options,
    Penalties,
    Sampling,
    Speculation,
)

_NEEDS = {
    MTP: "an MTP head",
    SIMPLE: "a small model with the same vocabulary",
    DFLASH: "a DFlash drafter",
}


def resolve(values: Values, files: ModelFiles, profile: Profile | None) -> Options:
    if "grammar" in values and "json_schema" in values:
        raise OptionError("Give a grammar or a JSON schema, not both.")
    for name in values.keys() & {"grammar", "json_schema", "draft_grammar"}:
        translate(values[name])
    sampling = files.sampling | {
        f.name: values[f.name] for f in fields(Sampling) if f.name in values
    }
    return Options(
        sampling=Sampling(**sampling),
        speculation=_speculation(values, files, profile),
        penalties=Penalties(
            repetition=values.get("repetition_penalty", 1.0),
            presence=values.get("presence_penalty", 0.0),
            frequency=values.get("frequency_penalty", 0.0),
            logit_bias=values.get("logit_bias", {}),
        ),
        max_tokens=values.get("max_tokens"),
        stop=values.get("stop", ()),
        ignore_eos=values.get("ignore_eos", False),
        grammar=values.get("grammar") or values.get("json_schema"),
        reasoning_budget=values.get("reasoning_budget", -1),
        logprobs=values.get("logprobs"),
        cache_prompt=values.get("cache_prompt", True),
    )


def check_depth(depth: int, files: ModelFiles, experimental: bool) -> None:
    cap = files.depth_max
    if depth > max(cap, MAX_DEPTH):
        raise OptionError(
            f"Depth {depth} is over the limit of {max(cap, MAX_DEPTH)} (this pack's cap is {cap}). "
            "For longer drafts, use --spec-draft-n-max with --spec-draft-p-min."
        )
    if depth > cap and not experimental:
        raise OptionError(
            f"Depth {depth} is over {files.pack.name}'s cap of {cap} (mtp_depth_max). "
            f"Add --experimental to go up to {MAX_DEPTH}."
        )


def _sources(values: Values, mode: str, files: ModelFiles) -> list[str]:
    kind = files.head_kind
    if "spec_type" in values:
        sources = [source for source in values["spec_type"] if source != "none"]
    elif mode == "auto":
        sources = [kind, NGRAM] if kind else [NGRAM]
    else:
        sources = [kind or MTP] if mode == "mtp" else []
    for source in sources:
        if source == MTP and not kind:
            raise OptionError(f"{files.no_head()} --generation-mode auto runs without one.")
        if source in _NEEDS and source != kind:
            loaded = f", and what is loaded is {_NEEDS[kind]}" if kind else ""
            raise OptionError(f"{source} needs {_NEEDS[source]} as --head{loaded}.")
    if values.get("speculative_ngram") and NGRAM not in sources:
        sources.append(NGRAM)
    return sources


def _speculation(values: Values, files: ModelFiles, profile: Profile | None) -> Speculation:
    depth, n_max = values.get("depth"), values.get("spec_draft_n_max")
    mode = values.get("generation_mode", "auto" if depth is None else "mtp")
    if mode == "ar" or 0 in (depth, n_max):
        return Speculation()
    sources = _sources(values, mode, files)
    with_head = files.head_kind in sources
    if depth and with_head:
        check_depth(depth, files, values.get("experimental", False))
    grammars = values.keys() & {"grammar", "json_schema", "draft_grammar"}
    if "draft_grammar" in grammars or (grammars and sources):
        sources.append(FORCED)
    if not sources:
        return Speculation()
    n_min, p_min = values.get("spec_draft_n_min", 0), values.get("spec_draft_p_min")
    chosen = min(filter(None, (depth, n_max)), default=None)
    usual = profile.depth if profile else files.depth_default
    fixed = chosen is not None or p_min is not None
    head_depth = (chosen or (usual or files.depth_default if fixed else usual)) * with_head
    max_adaptive_depth = (
        max(files.depth_max, usual, profile.gated_depth if profile else 0) * with_head
    )
    live = mode == "auto" and not fixed
    lookup_depth = n_max or MAX_DRAFTS
    if n_min > (
        most := lookup_depth
        if len(sources) > with_head
        else max_adaptive_depth
        if live
        else head_depth
    ):
        raise OptionError(f"n-min ({n_min}) is over the most drafts a round ({most}). Lower it.")
    tuned = profile if not (fixed or live) else None
    return Speculation(
        mode=mode,
        sources=tuple(sources),
        depth=head_depth,
        max_adaptive_depth=max_adaptive_depth,
        lookup_depth=lookup_depth,
        n_min=n_min,
        p_min=tuned.p_min if tuned else p_min or 0.0,
        sampling=values.get("spec_draft_sampling", profile.sampling if profile else "coupled"),
        steering="fixed" if fixed or not with_head else "live" if live else "guarded",
        draft_temperature=files.pack.file.draft_temperature,
        draft_vocab=values.get("draft_vocab", profile.draft_vocab if profile else 0),
        greedy_fence=values.get("greedy_max_context", GREEDY_FENCE),
        grammar=values.get("draft_grammar"),
    )
