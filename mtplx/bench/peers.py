"""Us beside mlx-lm and any OpenAI-style servers, in alternation, timed where the tokens arrive."""

import json
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mtplx.bench.base import Bench
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.kernels.platform import stock_platform
from mtplx.model import Model
from mtplx.tuning import statistics
from mtplx.tuning.race import PLAIN
from mtplx.tuning.results import Row, interval
from mtplx.types import MtplxError, OptionError, Options, Speculation

BASELINE = "mtplx plain"
TIMEOUT = 600
# Stock mlx-lm on a CPU takes minutes for a reply, so there it gets the first tokens of a few.
SLOW_PEER_TOKENS, SLOW_PEER_PROMPTS = 12, 2

Side = Callable[[list[Any], Options], Iterator[int]]  # yields the count of tokens so far


def _ours(model: Model, speculation: Speculation) -> Side:
    engine = model.new_engine()

    def side(messages: list[Any], options: Options) -> Iterator[int]:
        job = model.new_job(model.encode(messages), replace(options, speculation=speculation))
        return (job.output.stats.generated_tokens for _ in Batcher(engine).stream(job))

    return side


def mlx_lm_side(model: Model) -> Side:
    import mlx.core as mx
    from mlx_lm import stream_generate
    from mlx_lm.sample_utils import make_sampler
    from mlx_lm.utils import load_model

    from mtplx.models.families import family_for

    files, platform = model.files, stock_platform()
    family, on_gpu = family_for(files.checkpoint.config), platform.device.is_asynchronous
    weights, config = load_model(
        files.checkpoint.folder,
        lazy=True,
        get_model_classes=family.classes,
        trust_remote_code=files.trust_remote_code,
    )
    if not on_gpu:
        weights.set_dtype(mx.float32)  # its faster type there
    platform.kernels.prepare(
        weights, None if "quantization" in config else family.quantization(files.bits)
    )
    platform.device.materialize(weights)

    def side(messages: list[Any], options: Options) -> Iterator[int]:
        s, tokenizer = options.sampling, model.tokenizer.wrapped
        sampler = make_sampler(temp=s.temperature, top_p=s.top_p, min_p=s.min_p, top_k=s.top_k)
        limit = (options.max_tokens or -1) if on_gpu else SLOW_PEER_TOKENS
        replies = stream_generate(
            weights, tokenizer, model.encode(messages), limit, sampler=sampler
        )
        return (reply.generation_tokens for reply in replies)

    return side


def server_side(url: str, **fields: Any) -> Side:
    """`fields` go into each request. A prompt of token ids is completed as it is."""
    if not url.startswith(("http://", "https://")):
        raise OptionError(f"A peer is NAME=URL, such as llama=http://127.0.0.1:8080, not {url!r}.")
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    listed = json.loads(b"".join(request(f"{base}/models"))).get("data") or [{"id": "default"}]

    def side(messages: list[Any], options: Options) -> Iterator[int]:
        raw = isinstance(messages[0], int)
        body = {
            "model": listed[0]["id"],
            "prompt" if raw else "messages": messages,
            "max_tokens": options.max_tokens,
            **fields,
            **vars(options.sampling),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if not options.sampling.temperature:  # or a peer may sort the vocabulary for nothing
            body |= {"top_k": 1, "top_p": 1, "min_p": 0}
        count = 0
        for line in request(base + ("/completions" if raw else "/chat/completions"), body):
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                choice = (chunk.get("choices") or [{}])[0]
                delta = choice.get("delta") or {"content": choice.get("text")}
                # A chunk may hold several tokens, so the usage at the end sets the count right.
                if chunk.get("usage"):
                    yield chunk["usage"]["completion_tokens"]
                elif any(delta.get(key) for key in ("content", "reasoning_content", "reasoning")):
                    yield (count := count + 1)

    return side


def request(url: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
    data = (body and json.dumps(body).encode()) or None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
            yield from response
    except OSError as error:
        raise MtplxError(f"The peer at {url} did not answer: {error}.") from error


def decode_time(counts: Iterator[int]) -> tuple[int, float]:
    """The tokens after the first, and the time that they took."""
    arrivals = [(count, time.perf_counter()) for count in counts] or [(0, 0.0)]
    return arrivals[-1][0] - arrivals[0][0], arrivals[-1][1] - arrivals[0][1]


def peers(bench: Bench) -> list[Row]:
    model, options = bench.model, bench.options()
    servers = {name: server_side(url) for name, url in (bench.peers or {}).items()}
    sides = {BASELINE: _ours(model, PLAIN)}
    if model.files.head_kind:
        tuned = bench.drafting(generation_mode="mtp")
        sides[f"mtplx mtp, depth {tuned.depth}"] = _ours(model, tuned)
    sides |= {"mtplx auto": _ours(model, bench.drafting(generation_mode="auto")), **servers}
    for side in sides.values():
        list(side([{"role": "user", "content": "Count to ten."}], replace(options, max_tokens=16)))
    if not model.load_config.communicator:  # it would load the whole model here
        sides["mlx-lm"] = mlx_lm_side(model)
    prompts, samples = list(bench.mixed()) * bench.repeats, []
    for number, (_, content) in enumerate(prompts):
        bench.progress(f"Prompt {number + 1} of {len(prompts)}")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        skips = number >= SLOW_PEER_PROMPTS and not model.platform.device.is_asynchronous
        names = [name for name in sides if not (skips and name == "mlx-lm")]
        order = names[number % len(names) :] + names[: number % len(names)]
        samples.append({name: decode_time(sides[name](messages, options)) for name in order})
    return [
        {
            "side": name,
            **interval("tok_s", statistics.speed(samples, name)),
            **interval("speedup", statistics.speedup(samples, name, BASELINE)),
        }
        for name in sides
    ]
