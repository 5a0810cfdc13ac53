"""What Ollama's chat and generate routes share: a reply as lines of JSON, with its statistics."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import ClassVar

from mtplx.replies.cursor import Event
from mtplx.server.ollama.options import Options, SharedFields, asks_to_unload
from mtplx.server.protocol import Block, Failure, Json, ProtocolHandler, validated
from mtplx.stats import Logprob, Piece, Result


def json_line(value: Json) -> str:
    return json.dumps(value, separators=(",", ":")) + "\n"


def nanoseconds(seconds: float) -> int:
    """At least 1, because clients divide by a duration."""
    return max(1, round(seconds * 1e9))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def reply_name(model_name: str, body: Json) -> str:
    """The name of the model that answers, with the tag `:latest` if the request had it."""
    has_tag = str(body.get("model")).endswith(":latest")
    return tagged(model_name) if has_tag else model_name


class OllamaHandler(ProtocolHandler):
    """Every line of a stream has the shape of a whole reply, and the last one has `done`."""

    media_type = "application/x-ndjson"
    no_content: ClassVar[Json]  # what `content` gives for no blocks

    def read(self, body: Json) -> None:
        self.started = time.monotonic()  # the route sets it back to when the request arrived
        self.prompt_ids: Sequence[int] = ()  # the route sets them once the job is made
        self.unloads_model = asks_to_unload(body)
        self.model = reply_name(self.model, body)
        self._unsent: list[Block] = []  # what the current piece has added to the reply
        self.stream = self.extensions.stream is not False
        fields = validated(SharedFields, body)
        options = fields.options or Options()
        self.overrides |= options.settings()
        self.set_max_tokens(options.max_tokens)
        self.set_format(fields.grammar)
        self.overrides["logprobs"] = (fields.top_logprobs or 0) if fields.logprobs else None
        self.read_prompt(body, fields.effort)

    @staticmethod
    @abstractmethod
    def is_empty(body: Json) -> bool:
        """Whether a request asks for no reply, and so only loads or unloads its model."""

    @classmethod
    def empty_reply(cls, model_name: str, body: Json, done_reason: str) -> Json:
        reply = {"model": reply_name(model_name, body), "created_at": timestamp(time.time())}
        return {**reply, **cls.no_content, "done": True, "done_reason": done_reason}

    @abstractmethod
    def read_prompt(self, body: Json, effort: str | None) -> None:
        """Set `prompt`."""

    @abstractmethod
    def content(self, blocks: Sequence[Block]) -> Json:
        """The fields that hold these parts of a reply."""

    def envelope(self, blocks: Sequence[Block] = ()) -> Json:
        created_at = timestamp(time.time())
        return {
            "model": self.model,
            "created_at": created_at,
            **self.content(blocks),
            "done": False,
        }

    def opening(self) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        """A line with empty content, since the official clients parse even a blank line."""
        return json_line(self.envelope())

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        if block.kind != "call":
            self._unsent.append(Block(block.kind, block.id, text=text))
        return ()

    def close_block(self, block: Block) -> Iterable[str]:
        if block.kind == "call":  # its arguments are an object, so they cannot be sent in parts
            self._unsent.append(block)
        return ()

    def encode_events(self, events: list[Event], piece: Piece) -> Iterable[str]:
        """Thinking and answer get separate lines, because many clients read only one of them from
        a line. The piece's log probabilities go with its last line."""
        yield from super().encode_events(events, piece)
        lines = [self.envelope([block]) for block in self._unsent]
        self._unsent = []
        if piece.logprobs:
            lines = lines or [self.envelope()]
            lines[-1]["logprobs"] = self._logprobs(piece.logprobs)
        yield from map(json_line, lines)

    def _logprobs(self, entries: Sequence[Logprob]) -> list[Json]:
        described = []
        for entry in entries:
            fields = self._scored(entry.token, entry.logprob)
            if entry.top:
                fields["top_logprobs"] = [self._scored(*other) for other in entry.top]
            described.append(fields)
        return described

    def _scored(self, token: int, logprob: float) -> Json:
        text, data = self.tokenizer.decode([token]), self.tokenizer.token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    def ending(self, result: Result) -> Json:
        """The fields that only a whole reply and the last line of a stream have."""
        stats, total = result.stats, time.monotonic() - self.started
        return {
            "done": True,
            "done_reason": result.finish_reason,
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(total - stats.ttft_s - stats.decode_s),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": nanoseconds(stats.ttft_s),
            "eval_count": stats.generated_tokens,
            "eval_duration": nanoseconds(stats.decode_s),
        }

    def closing(self, result: Result) -> Iterable[str]:
        yield json_line(self.envelope() | self.ending(result))

    def whole(self, result: Result) -> Json:
        reply = self.envelope(self.blocks) | self.ending(result)
        if result.logprobs:
            reply["logprobs"] = self._logprobs(result.logprobs)
        return reply

    @staticmethod
    def error(failure: Failure) -> Json:
        return {"error": failure.message}

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        yield json_line(self.error(failure))
