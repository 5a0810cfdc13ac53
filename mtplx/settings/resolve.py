"""Resolve settings, the tuned profile and the model's defaults into one generation's options."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from mtplx.settings import parsers
from mtplx.settings.profiles import Profile
from mtplx.settings.schema import DraftingSettings, GenerationSettings
from mtplx.types import (
    FORCED,
    MAX_DEPTH,
    MAX_DRAFTS,
    MODEL_DRAFTERS,
    MTP,
    NGRAM,
    Grammar,
    OptionError,
    Options,
    Penalties,
    Sampling,
    Speculation,
    Steering,
)


@dataclass(frozen=True, kw_only=True)
class ModelDefaults:
    """What resolving needs to know about a model."""

    name: str
    sampling: Sampling
    head_kind: str | None  # one of MODEL_DRAFTERS, if the model has a head or a draft model
    why_no_head: str  # a message for the user, if it has neither
    depth_default: int  # the depth before tuning
    depth_max: int  # the pack's cap
    draft_temperature: float


class _HeadPlan(NamedTuple):
    """How the head or draft model is run."""

    steering: Steering
    depth: int
    p_min: float
    reads_confidences: bool = False


def resolve(settings: GenerationSettings, model: ModelDefaults, profile: Profile | None) -> Options:
    """Settings come first, then the profile, then the model. `check_drafters` has passed."""
    if settings.grammar and settings.json_schema:
        raise OptionError("Give a grammar or a JSON schema, not both.")
    given = settings.given()
    sampling = {field.name: given[field.name] for field in fields(Sampling) if field.name in given}
    return Options(
        sampling=replace(model.sampling, **sampling),
        speculation=_speculation(settings, model, profile),
        penalties=Penalties(
            repetition=settings.repetition_penalty,
            presence=settings.presence_penalty,
            frequency=settings.frequency_penalty,
            logit_bias=settings.logit_bias or {},
        ),
        max_tokens=settings.max_tokens,
        stop=settings.stop,
        ignore_eos=settings.ignore_eos,
        grammar=settings.grammar or settings.json_schema,
        reasoning_budget=settings.reasoning_budget,
        logprobs=settings.logprobs,
        cache_prompt=settings.cache_prompt,
    )


def with_grammar(options: Options, grammar: Grammar) -> Options:
    """Resolved options under another grammar, which is also a drafter."""
    speculation = options.speculation
    if speculation.sources and FORCED not in speculation.sources:
        speculation = replace(speculation, sources=(*speculation.sources, FORCED))
    return replace(options, grammar=grammar, speculation=speculation)


def check_drafters(settings: DraftingSettings, known: Collection[str]) -> None:
    """Refuse a `spec_type` that names no known drafter. The grammar's is not for choosing."""
    for name in settings.spec_type or ():
        selectable = [drafter for drafter in known if drafter != FORCED]
        parsers.parse_one(settings.label("spec_type"), parsers.choice("none", *selectable), name)


def check_depth(depth: int, model: ModelDefaults, experimental: bool) -> None:
    cap = model.depth_max
    limit = max(cap, MAX_DEPTH)
    if depth > limit:
        raise OptionError(
            f"Depth {depth} is over the limit of {limit} (this pack's cap is {cap}). "
            "For longer drafts, use --spec-draft-n-max with --spec-draft-p-min."
        )
    if depth > cap and not experimental:
        raise OptionError(
            f"Depth {depth} is over {model.name}'s cap of {cap} (mtp_depth_max). "
            f"Add --experimental to go up to {MAX_DEPTH}."
        )


def _speculation(
    settings: GenerationSettings, model: ModelDefaults, profile: Profile | None
) -> Speculation:
    mode = settings.generation_mode or ("auto" if settings.depth is None else "mtp")
    if mode == "ar" or settings.spec_draft_n_max == 0:
        return Speculation()
    sources = _sources(settings, mode, model)
    if not sources:
        return Speculation()

    if model.head_kind in sources:
        head = _plan_head(settings, mode, model, profile)
    else:
        head = _HeadPlan("fixed", depth=0, p_min=settings.spec_draft_p_min or 0.0)
    lookup_depth = settings.spec_draft_n_max or MAX_DRAFTS

    uses_lookup = any(source not in MODEL_DRAFTERS for source in sources)
    longest_draft = lookup_depth if uses_lookup else head.depth
    if settings.spec_draft_n_min > longest_draft:
        raise OptionError(
            f"n-min ({settings.spec_draft_n_min}) is over the most drafts a round "
            f"({longest_draft}). Lower it."
        )

    tuned_sampling = profile.sampling if profile else "coupled"
    tuned_vocab = profile.draft_vocab if profile else 0
    return Speculation(
        mode=mode,
        sources=sources,
        depth=head.depth,
        lookup_depth=lookup_depth,
        n_min=settings.spec_draft_n_min,
        p_min=head.p_min,
        sampling=settings.spec_draft_sampling or tuned_sampling,
        steering=head.steering,
        reads_confidences=head.reads_confidences,
        draft_temperature=model.draft_temperature,
        draft_vocab=tuned_vocab if settings.draft_vocab is None else settings.draft_vocab,
        uses_shortlist=settings.draft_vocab != 0,
        greedy_fence=settings.greedy_max_context,
        grammar=settings.draft_grammar,
    )


def _sources(settings: GenerationSettings, mode: str, model: ModelDefaults) -> tuple[str, ...]:
    """The names of the drafters to use."""
    if settings.depth == 0:  # as in Colibri, this leaves a draft grammar on
        return (FORCED,) if settings.draft_grammar else ()
    if settings.spec_type:
        sources = [name for name in settings.spec_type if name != "none"]
    elif mode == "mtp":
        sources = [model.head_kind or MTP]
    elif model.head_kind:
        sources = [model.head_kind, NGRAM]
    else:
        sources = [NGRAM]
    for source in sources:
        if source in MODEL_DRAFTERS:
            _check_loaded(source, model)
    if settings.speculative_ngram and NGRAM not in sources:
        sources.append(NGRAM)
    output_is_constrained = settings.grammar or settings.json_schema
    if settings.draft_grammar or (output_is_constrained and sources):
        sources.append(FORCED)
    return tuple(sources)


def _check_loaded(source: str, model: ModelDefaults) -> None:
    """Refuse a drafter whose weights the model was not loaded with."""
    if source == model.head_kind:
        return
    needs = f"{source} needs {MODEL_DRAFTERS[source]} as --head"
    if model.head_kind:
        raise OptionError(f"{needs}, and what is loaded is {MODEL_DRAFTERS[model.head_kind]}.")
    if source == MTP:
        raise OptionError(f"{model.why_no_head} --generation-mode auto runs without one.")
    raise OptionError(f"{needs}.")


def _plan_head(
    settings: DraftingSettings, mode: str, model: ModelDefaults, profile: Profile | None
) -> _HeadPlan:
    """A depth or a p-min from the user is followed exactly. Otherwise the mode decides."""
    if settings.depth:
        check_depth(settings.depth, model, settings.experimental)
    tuned_depth = profile.depth if profile else model.depth_default

    limits = [limit for limit in (settings.depth, settings.spec_draft_n_max) if limit]
    if limits:
        return _HeadPlan("fixed", min(limits), settings.spec_draft_p_min or 0.0)
    if settings.spec_draft_p_min is not None:
        # The user wants drafts, even where tuning chose depth 0.
        return _HeadPlan("fixed", tuned_depth or model.depth_default, settings.spec_draft_p_min)
    if mode == "auto":
        deepest_that_paid = profile.gated_depth if profile else 0
        return _HeadPlan(
            "live",
            depth=max(model.depth_max, tuned_depth, deepest_that_paid),
            p_min=0.0,
            reads_confidences=profile.reads_confidences if profile else False,
        )
    return _HeadPlan("guarded", tuned_depth, profile.p_min if profile else 0.0)
