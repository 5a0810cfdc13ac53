"""Reads the text of a GBNF grammar, with the syntax that llama.cpp gives it."""

import re

from mtplx.engine.grammar.gbnf.nodes import Node, Ranges, choice, sequence, without
from mtplx.engine.grammar.limits import (
    MAX_GRAMMAR_ELEMENTS,
    MAX_GRAMMAR_NESTING,
    MAX_GRAMMAR_RULES,
    MAX_REPETITIONS,
    GrammarError,
    check_limit,
)

# Every character that a reply can hold. llama.cpp never matches NUL.
ANY_CHARACTER: Ranges = ((1, 0xD7FF), (0xE000, 0x10FFFF))
ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
SHORT_REPETITIONS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_NUMBER = re.compile(r"[0-9]{1,19}")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_TOKEN_NAME = re.compile(r"<[^>]*>")


def parse(text: str) -> dict[str, Node]:
    """The rules by name. Of two rules with one name, the later counts."""
    return _Parser(text).read_rules()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0
        self._rules: dict[str, Node] = {}
        self._literal_characters: dict[int, Node] = {}
        self._num_elements = 0
        # For the rule and each open parenthesis in it, the items of each alternative so far.
        self._groups: list[list[list[Node]]] = []

    def read_rules(self) -> dict[str, Node]:
        count = 0
        self._match(_SPACE_AND_LINES)
        while self._peek():
            count += 1
            check_limit(count, MAX_GRAMMAR_RULES, "rules")
            rule = self._rule(self._require(_NAME, "a rule's name"))
            self._match(_SPACE)
            self._expect("::=")
            self._match(_SPACE_AND_LINES)
            rule.children = [self._read_body()]
            self._match(_SPACE_AND_LINES)
        self._rule("root")
        for name, rule in self._rules.items():
            if not rule.children:
                raise GrammarError(f"is not valid: the rule {name[:100]!r} is not defined.")
        return self._rules

    def _rule(self, name: str) -> Node:
        return self._rules.setdefault(name, Node("rule", name=name))

    def _read_body(self) -> Node:
        self._groups = [[[]]]
        while len(self._groups) > 1 or self._peek() not in ("", "\r", "\n"):
            self._num_elements += 1
            check_limit(self._num_elements, MAX_GRAMMAR_ELEMENTS, "elements")
            self._read_element()
            self._skip_space()
        return self._close_group()

    def _read_element(self) -> None:
        items = self._groups[-1][-1]
        if self._take("("):
            check_limit(len(self._groups), MAX_GRAMMAR_NESTING, "levels of parentheses")
            self._groups.append([[]])
        elif len(self._groups) > 1 and self._take(")"):
            group = self._close_group()
            self._groups[-1][-1].append(group)
        elif self._take("|"):
            self._groups[-1].append([])
            self._match(_SPACE_AND_LINES)
        elif self._peek() in ("{", *SHORT_REPETITIONS):
            if not items:
                raise self._error("expected something to repeat")
            least, most = self._read_repetition()
            repeated = Node("repeat", [items[-1]], least=least, most=most)
            items[-1] = sequence([]) if most == 0 else repeated
        else:
            items.append(self._read_item())

    def _close_group(self) -> Node:
        return choice([sequence(items) for items in self._groups.pop()])

    def _read_item(self) -> Node:
        if self._take('"'):
            return self._read_literal()
        if self._take("["):
            return self._read_class()
        if self._take("."):
            return Node("characters", ranges=ANY_CHARACTER)
        if self._peek() in ("<", "!"):
            return self._read_tokens()
        end = "')'" if len(self._groups) > 1 else "the end of the line"
        return self._rule(self._require(_NAME, f"an item or {end}"))

    def _read_literal(self) -> Node:
        characters = []
        while not self._take('"'):
            code = self._read_character()
            if code not in self._literal_characters:
                self._literal_characters[code] = _characters([(code, code)], negated=False)
            characters.append(self._literal_characters[code])
        return sequence(characters)

    def _read_class(self) -> Node:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = last = self._read_character()
            if self._peek(2) != "-]" and self._take("-"):
                last = self._read_character()
            ranges.append((first, last))
        return _characters(ranges, negated) if ranges else sequence([])

    def _read_character(self) -> int:
        if not (character := self._peek()):
            raise self._error("a literal or a class is not closed")
        if character != "\\":
            self._position += 1
            return ord(character)
        if escape := self._match(_HEX_ESCAPE):
            return int(escape[2:], 16)
        if (letter := self._peek(2)[1:]) not in ESCAPES:
            raise self._error("unknown or incomplete escape")
        self._position += 2
        return ord(ESCAPES[letter])

    def _read_tokens(self) -> Node:
        negated = self._take("!")
        if not self._take("<["):
            return Node("tokens", name=self._require(_TOKEN_NAME, "<token>"), negated=negated)
        ranges: list[tuple[int, int]] = []
        while not ranges or self._take(","):
            first = last = int(self._require(_NUMBER, "a token id"))
            if self._take("-"):
                last = int(self._require(_NUMBER, "a token id"))
            if last < first:
                raise self._error("a range of token ids ends before it starts")
            ranges.append((first, last))
        self._expect("]>")
        return Node("tokens", ranges=tuple(sorted(ranges)), negated=negated)

    def _read_repetition(self) -> tuple[int, int | None]:
        sign = self._peek()
        self._position += 1
        if sign in SHORT_REPETITIONS:
            return SHORT_REPETITIONS[sign]
        if (least := self._read_count()) is None:
            raise self._error("expected a number")
        most = self._read_count() if self._take(",") else least
        self._expect("}")
        check_limit(least, MAX_REPETITIONS, "required repetitions")
        if most is None or most > MAX_REPETITIONS:  # llama.cpp takes a large bound as none
            return least, None
        if most < least:
            raise self._error("a repetition's maximum is below its minimum")
        return least, most

    def _read_count(self) -> int | None:
        self._skip_space()
        digits = self._match(_NUMBER)
        self._skip_space()
        return int(digits) if digits else None

    def _skip_space(self) -> None:
        self._match(_SPACE_AND_LINES if len(self._groups) > 1 else _SPACE)

    def _peek(self, length: int = 1) -> str:
        return self._text[self._position : self._position + length]

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._position)
        if found:
            self._position += len(text)
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise self._error(f"expected {text!r}")

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        if match is None:
            return ""
        self._position = match.end()
        return match[0]

    def _require(self, pattern: re.Pattern[str], description: str) -> str:
        if not (text := self._match(pattern)):
            raise self._error(f"expected {description}")
        return text

    def _error(self, problem: str) -> GrammarError:
        line = self._text.count("\n", 0, self._position) + 1
        place = repr(self._peek(20)) if self._peek() else "the end"
        return GrammarError(f"is not valid: {problem} in line {line}, at {place}.")


def _characters(ranges: list[tuple[int, int]], negated: bool) -> Node:
    others = without(ANY_CHARACTER, ranges)
    return Node("characters", ranges=others if negated else without(ANY_CHARACTER, others))
