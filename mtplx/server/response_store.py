"""The responses that later requests may continue, in memory and within fixed limits."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mtplx.server.protocol import Json

MAX_RESPONSES = 4096
MAX_BYTES = 128 * 2**20
MAX_REASONS = 16384  # ids for which an error can still say why they are not stored


class NotStored(LookupError):
    """Its message says why."""


@dataclass(eq=False, repr=False)
class Turn:
    """What one response added to a conversation. All that came before is shared, not copied."""

    previous: "Turn | None"
    items: bytes  # a JSON list of its input and output items
    holders: int = 0  # the stored response that it belongs to, and the held turns that follow it

    def chain(self) -> Iterator["Turn"]:
        """This turn, and then each earlier one."""
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.previous

    def conversation(self) -> list[Json]:
        turns = reversed(list(self.chain()))
        return [item for turn in turns for item in json.loads(turn.items)]


class _Entry(NamedTuple):
    turn: Turn
    response: bytes  # as JSON
    output: dict[str, bytes]  # each of its output items as JSON, by id

    @property
    def size(self) -> int:
        """In bytes, without its turn."""
        return len(self.response) + sum(map(len, self.output.values()))


class ResponseStore:
    """The least recently used responses are evicted. A turn outlives its response, and counts
    toward `max_bytes`, for as long as a stored response continues it. Any thread may use this."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._limits = f"{max_responses} responses and {max_bytes / 2**20:g} MiB"
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the least recently used first
        self._response_of_item: dict[str, str] = {}
        self._reasons: OrderedDict[str, str] = OrderedDict()
        self.used_bytes = 0

    def add(self, response: Json, previous: Turn | None, items: list[Json]) -> None:
        """Store a response, whose request and output added `items` to the `previous` turn."""
        turn = Turn(previous, json.dumps(items).encode())
        output = {item["id"]: json.dumps(item).encode() for item in response["output"]}
        entry = _Entry(turn, json.dumps(response).encode(), output)
        if entry.size + sum(len(each.items) for each in turn.chain()) > self._max_bytes:
            reason = f"Its conversation is too large for the store, which holds {self._limits}."
            self.decline(response["id"], reason)
            return
        with self._lock:
            self._insert(response["id"], entry)
            while len(self._entries) > self._max_responses or self.used_bytes > self._max_bytes:
                reason = f"It was evicted, since the server keeps at most {self._limits}."
                self._remove(next(iter(self._entries)), reason)

    def decline(self, response_id: str, reason: str) -> None:
        """Note why a response is not stored, for a client that asks for it later."""
        with self._lock:
            self._note(response_id, reason)

    def turn(self, response_id: str) -> Turn:
        with self._lock:
            return self._use(response_id).turn

    def response(self, response_id: str) -> bytes:
        with self._lock:
            return self._use(response_id).response

    def item(self, item_id: str) -> bytes | None:
        """An output item of a stored response, as JSON."""
        with self._lock:
            if item_id not in self._response_of_item:
                return None
            return self._use(self._response_of_item[item_id]).output[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._use(response_id)
            self._remove(response_id, "It was deleted.")

    def _use(self, response_id: str) -> _Entry:
        if response_id not in self._entries:
            unknown = (
                "It never finished here, or it is from before the last restart or long evicted: "
                f"the server keeps at most {self._limits}, in memory only."
            )
            raise NotStored(self._reasons.get(response_id, unknown))
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def _insert(self, response_id: str, entry: _Entry) -> None:
        self._entries[response_id] = entry
        self._response_of_item |= dict.fromkeys(entry.output, response_id)
        self.used_bytes += entry.size
        # Earlier turns are usually held already, but may have been let go during the request.
        for turn in entry.turn.chain():
            turn.holders += 1
            if turn.holders > 1:
                break
            self.used_bytes += len(turn.items)

    def _remove(self, response_id: str, reason: str) -> None:
        entry = self._entries.pop(response_id)
        self._note(response_id, reason)
        for item_id in entry.output:
            del self._response_of_item[item_id]
        self.used_bytes -= entry.size
        for turn in entry.turn.chain():
            turn.holders -= 1
            if turn.holders:
                break
            self.used_bytes -= len(turn.items)

    def _note(self, response_id: str, reason: str) -> None:
        self._reasons[response_id] = reason
        if len(self._reasons) > MAX_REASONS:
            self._reasons.popitem(last=False)
