"""A user's program: the Python API, the commands' JSON and the routes. It takes a model and a URL."""

import json
import subprocess
import sys
import urllib.request

import mtplx

FOLDER, URL = sys.argv[1:]
CHAT = [{"role": "user", "content": "Hello"}]
STATS = """prompt_tokens generated_tokens forwards drafted accepted acceptance acceptance_by_depth
    tokens_per_forward mean_draft_length decode_tok_s prompt_tok_s ttft_s depth backend ranks"""
TIMINGS = """prompt_n cache_n prompt_ms predicted_n predicted_ms predicted_per_second draft_n
    draft_n_accepted"""
ROW = "depth tok_s speedup acceptance tokens_per_forward"


def has(value, keys):
    assert set(keys.split()) <= value.keys(), (keys, value)
    return value


def command(*words):
    done = subprocess.run([sys.executable, "-m", "mtplx", *words, "--json"], capture_output=True)
    return json.loads(done.stdout)


def route(path, **body):
    request = urllib.request.Request(URL + path, json.dumps(body).encode() if body else None)
    text = urllib.request.urlopen(request).read().decode()
    return json.loads(text) if text.startswith("{") else text


model = mtplx.load(FOLDER, temperature=0.7, ignore_eos=True)
result = model.generate("Hello", max_tokens=8, seed=1, generation_mode="mtp", depth=2)
pieces = list(model.stream(CHAT, max_tokens=8, seed=1, depth=0))
assert isinstance(model, mtplx.Model) and isinstance(result, mtplx.Result)
assert isinstance(pieces[0], mtplx.Piece) and isinstance(result.stats, mtplx.Stats)
assert "".join(piece.text for piece in pieces) == result.text and result.finish_reason == "length"
assert all(hasattr(result.stats, name) for name in STATS.split())
assert model.generate([1, 2], max_tokens=2).stats.prompt_tokens == 2
grammar = mtplx.Grammar("gbnf", 'root ::= "ok"')
assert model.generate("ab", raw=True, grammar=grammar, ignore_eos=False).text == "ok"
assert model.generate("Hi", json_schema={"const": 1}, ignore_eos=False).text == "1"
assert issubclass(mtplx.ContextError, mtplx.OptionError)
for error in (mtplx.OptionError, mtplx.ModelError, mtplx.ConfigError):
    assert issubclass(error, mtplx.MtplxError)

short = "--model", FOLDER, "--max-tokens", "8"
has(has(command("run", "Hello", *short), "text tokens finish_reason")["stats"], STATS)
tuned = command("tune", *short, "--budget", "1", "--depths", "1", "--no-save")
has(has(tuned, "depth speedup")["candidates"][0], ROW)
has(has(command("bench", *short, "--depths", "1"), "machine model")["rows"][0], ROW)
has(has(command("doctor", "--model", FOLDER), "healthy")["checks"][0], "name ok detail")

speculative = {"mode": "mtp", "depth": 2, "sampling": "greedy", "p_min": 0.1}
reply = route("/v1/chat/completions", messages=CHAT, max_tokens=4, speculative=speculative)
has(has(reply, "choices usage")["timings"], TIMINGS)
has(route("/v1/completions", prompt="Hi", max_tokens=4, cache_prompt=False), "choices timings")
has(route("/v1/responses", input="Hi", max_output_tokens=4), "output usage status")
has(route("/v1/messages", messages=CHAT, max_tokens=4), "content stop_reason usage")
has(route("/v1/messages/count_tokens", messages=CHAT), "input_tokens")
has(route("/v1/models")["data"][0], "id context_length")
has(route("/health"), "model generation_mode depth backend")
has(route("/stats"), "total last requests_running")
assert "mtplx_prompt_tokens_total" in route("/metrics") and "<html" in route("/")
assert route("/v1/completions", prompt="Hi", max_tokens=2, stream=True).endswith("[DONE]\n\n")
print(json.dumps(result.tokens))
