"""Find the end of a string in a notation that has no escapes.

A closing tag ends the string only where the notation goes on after it, and only if it does not
belong to an example call inside the string. A place that may be the end is remembered, and the text
after it is held back until a certain end comes, or the reply ends without one.
"""

from collections.abc import Callable
from typing import NamedTuple

from mtplx.replies.cursor import MAX_REWINDS, Cursor, Parsing, Pattern, Sink

# The kinds of doubtful end, the most likely first.
BEFORE_PROSE, AFTER_UNCLOSED_EXAMPLE, DRIFT = range(3)


class Delimiters(NamedTuple):
    """Patterns that match from a string's end on. Those before a parameter capture its `key`."""

    first_character: Pattern  # of any of the patterns below
    before_parameter: tuple[Pattern, ...]
    before_end: tuple[Pattern, ...]  # of the call
    # Forms that templates never write.
    drift_before_parameter: tuple[Pattern, ...]
    drift: tuple[Pattern, ...]
    # The start and the end of a string of an example call, and a whole example without strings.
    opener: Pattern
    closer: Pattern
    empty_example: tuple[Pattern, ...] = ()


class Surroundings(NamedTuple):
    """What is known of the call that a string is in."""

    seen_keys: set[str]
    declared_keys: set[str]
    is_followed_by_prose: Callable[[], Parsing[bool]]  # from the end of a call


class StringReader:
    def __init__(
        self, cursor: Cursor, delimiters: Delimiters, call: Surroundings, sink: Sink
    ) -> None:
        self._cursor, self._delimiters, self._call, self._sink = cursor, delimiters, call, sink
        self._sent = cursor.position
        self._depth = 0  # how many strings of examples are open
        self._doubts: dict[int, int] = {}  # the first position of each kind
        self._doubtful_key: str | None = None
        self._has_example_ended = False

    def read(self) -> Parsing[bool]:
        """Send the string to the sink, and stop at its end. Returns False if it has none."""
        cursor = self._cursor
        while (yield from cursor.seek(self._delimiters.first_character, self._send)):
            if (yield from self._is_end()):
                return self._end_at(cursor.position)
            if self._doubts and cursor.num_rewinds >= MAX_REWINDS:
                break
            yield from self._step()
            self._send()
        if self._doubts and not (cursor.was_cut and cursor.num_rewinds < MAX_REWINDS):
            cursor.num_rewinds += 1
            return self._end_at(self._doubts[min(self._doubts)])
        self._end_at(cursor.position)
        return False

    def _send(self, _: str = "") -> None:
        if not self._doubts:
            self._end_at(self._cursor.position)

    def _end_at(self, position: int) -> bool:
        self._sink(self._cursor.slice(self._sent, position))
        self._sent = self._cursor.position = position
        return True

    def _doubt(self, kind: int) -> None:
        self._doubts.setdefault(kind, self._cursor.position)

    def _is_end(self) -> Parsing[bool]:
        """Whether the string certainly ends here. If it only may, that is remembered."""
        cursor, delimiters = self._cursor, self._delimiters
        if found := (yield from cursor.peek(*delimiters.before_parameter)):
            return self._is_end_before(found.groupdict().get("key"))
        if found := (yield from cursor.peek(*delimiters.before_end)):
            return (yield from self._is_end_of_call(len(found[0])))
        if self._depth:
            return False
        if found := (yield from cursor.peek(*delimiters.drift_before_parameter)):
            is_expected = found["key"] in self._call.declared_keys - self._call.seen_keys
            if is_expected and BEFORE_PROSE not in self._doubts:
                self._doubtful_key = found["key"]
                self._doubt(BEFORE_PROSE)
        elif (yield from cursor.peek(*delimiters.drift)):
            self._doubt(DRIFT)
        return False

    def _is_end_before(self, key: str | None) -> bool:
        if key in self._call.seen_keys:
            return False
        if key and key == self._doubtful_key:  # this is the parameter, so the earlier one was text
            self._doubtful_key = None
            del self._doubts[BEFORE_PROSE]
        if self._depth:
            self._doubt(AFTER_UNCLOSED_EXAMPLE)
        return not self._depth

    def _is_end_of_call(self, length: int) -> Parsing[bool]:
        cursor = self._cursor
        if self._depth:
            self._has_example_ended = True
            self._doubt(AFTER_UNCLOSED_EXAMPLE)
            return False
        start = cursor.position
        cursor.position += length
        has_prose = yield from self._call.is_followed_by_prose()
        cursor.position = start
        if has_prose:
            self._doubt(BEFORE_PROSE)
        return not has_prose

    def _step(self) -> Parsing[None]:
        """Move on from a place that is not the end, and follow the nesting of examples."""
        cursor, delimiters = self._cursor, self._delimiters
        if (yield from cursor.accept(*delimiters.empty_example)):
            return
        if self._depth and (yield from cursor.accept(*delimiters.before_end, delimiters.closer)):
            self._depth -= 1
        elif (yield from cursor.accept(delimiters.opener)):
            self._depth += 1
            if self._has_example_ended:  # ending there would make a real call of this example
                self._doubts.pop(AFTER_UNCLOSED_EXAMPLE, None)
                self._has_example_ended = False
        else:
            cursor.position += 1
