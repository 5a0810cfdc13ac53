"""Decides which parts of a grammar are matched by llguidance's lexer, and which by its parser.

The lexer matches a regex, called a lexeme, many times faster than the parser would. But it is
greedy and never backtracks, so `[^\\n]+` as a lexeme would swallow the "." that should follow it.
That cannot happen if all the ways to parse a text agree on where its lexemes start.

A step from one character to the next is made by one sequence or repetition, its owner. If the
owner is left to the parser, the step starts a lexeme. So the owners of any two steps that can take
the same byte after the same text are tied: both are in lexemes, or both are left to the parser.
Recursive rules and token references need the parser, and so does all that contains them or is
tied to them. The search ignores repetition counts and where a recursive rule was called from,
which can only add ties.
"""

from collections import defaultdict
from dataclasses import replace

from mtplx.engine.grammar.gbnf.nodes import (
    Node,
    leading_children,
    parents_of,
    reachable,
    rules_in_cycles,
    shortest_lengths,
)
from mtplx.engine.grammar.limits import GrammarError

# Past these, every character is left to the parser, which is always right but slower.
MAX_EXPANDED_NODES = 30_000
MAX_REGEX_NODES = 300_000
MAX_SEARCH_STEPS = 500_000

Step = tuple[Node, Node]  # the owner, and the characters or tokens that it leads to


class _TooLarge(Exception):
    pass


def divide(root: Node) -> tuple[Node, set[Node]]:
    """An equivalent grammar, and those of its nodes that are left to the parser."""
    nodes = reachable(root)
    recursive = set(rules_in_cycles({node: node.children for node in nodes}))
    tokens = [node for node in nodes if node.kind == "tokens"]
    try:
        if not recursive and not tokens:
            _check_regex_size(root)
            return root, set()
        tree = _expand(root, recursive)
        return tree, _Search(tree).parsed_nodes()
    except _TooLarge:
        if any(node.negated for node in tokens):
            raise GrammarError("is too large for a grammar with !<token>.") from None
        return root, {node for node in nodes if node.kind != "characters"}


def _check_regex_size(root: Node) -> None:
    expanded = [root]
    for node in expanded:
        expanded += node.children
        if len(expanded) > MAX_REGEX_NODES:
            raise _TooLarge


def _expand(root: Node, recursive: set[Node]) -> Node:
    """A copy in which only the recursive rules are shared. The others are written out."""
    shared = {rule: replace(rule) for rule in recursive}
    start = Node("sequence", [root])
    copies = [start, *shared.values()]
    for copy in copies:
        originals, copy.children = copy.children, []
        for child in originals:
            while child.kind == "rule" and child not in shared:
                child = child.children[0]
            if child not in shared:
                copies.append(replace(child))
            copy.children.append(shared.get(child, copies[-1]))
        if len(copies) > MAX_EXPANDED_NODES:
            raise _TooLarge
    return start


class _Search:
    """Visits each set of places that one text can lead to, as in the subset construction."""

    def __init__(self, tree: Node) -> None:
        self._tree, self._nodes = tree, reachable(tree)
        self._lengths = shortest_lengths(self._nodes)
        self._places: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node in self._nodes:
            for index, child in enumerate(node.children):
                self._places[child].append((node, index))
        self._bytes = _first_bytes(self._nodes)
        self._steps: dict[Node, set[Step]] = {}
        self._budget = MAX_SEARCH_STEPS

    def parsed_nodes(self) -> set[Node]:
        parents, ties = parents_of(self._nodes), self._ties()
        pending = [node for node in self._nodes if node.kind in ("rule", "tokens")]
        parsed = set(pending)
        while pending:
            node = pending.pop()
            found = {*parents[node], *ties[node]} - parsed
            parsed |= found
            pending += found
        return parsed

    def _ties(self) -> dict[Node, set[Node]]:
        ties: dict[Node, set[Node]] = defaultdict(set)
        seen = set()
        pending = [{(self._tree, leaf) for leaf in self._first_leaves(self._tree)}]
        while pending:
            for steps in self._group_by_byte(pending.pop()):
                first, *others = {owner for owner, _ in steps}
                for owner in others:
                    ties[first].add(owner)
                    ties[owner].add(first)
                leaves = frozenset(leaf for _, leaf in steps)
                if leaves not in seen:
                    seen.add(leaves)
                    pending.append({step for leaf in leaves for step in self._steps_after(leaf)})
        return ties

    def _group_by_byte(self, steps: set[Step]) -> list[list[Step]]:
        """For each class of bytes, the steps that can take it."""
        _check_negated_tokens([leaf for _, leaf in steps])
        classes = {-1}  # every bit
        for mask in {self._bytes[leaf] for _, leaf in steps}:
            classes = {part for each in classes for part in (each & mask, each & ~mask) if part}
        self._spend(len(classes) * len(steps))
        groups = ([step for step in steps if self._bytes[step[1]] & each] for each in classes)
        return [group for group in groups if group]

    def _steps_after(self, leaf: Node) -> set[Step]:
        if leaf not in self._steps:
            self._steps[leaf] = self._find_steps_after(leaf)
        self._spend(len(self._steps[leaf]))
        return self._steps[leaf]

    def _find_steps_after(self, leaf: Node) -> set[Step]:
        steps: set[Step] = set()
        ended, seen = [leaf], {leaf}
        for node in ended:
            for parent, index in self._places[node]:
                following, can_end = self._children_after(parent, index)
                steps |= {(parent, each) for each in self._first_leaves(*following)}
                if can_end and parent not in seen:
                    seen.add(parent)
                    ended.append(parent)
        return steps

    def _children_after(self, parent: Node, index: int) -> tuple[list[Node], bool]:
        """The children that can come next after one, and whether `parent` can end instead."""
        if parent.kind == "repeat" and parent.most != 1:
            return parent.children, True
        following = []
        if parent.kind == "sequence":
            for later in range(index + 1, len(parent.children)):
                following.append(parent.children[later])
                if self._lengths[following[-1]]:
                    return following, False
        return following, True

    def _first_leaves(self, *nodes: Node) -> list[Node]:
        entered, seen = list(nodes), set(nodes)
        for node in entered:
            children = set(leading_children(node, self._lengths)) - seen
            seen |= children
            entered += children
        self._spend(1 + len(entered))
        return [node for node in entered if node.kind in ("characters", "tokens")]

    def _spend(self, steps: int) -> None:
        self._budget -= steps
        if self._budget < 0:
            raise _TooLarge


def _first_bytes(nodes: list[Node]) -> dict[Node, int]:
    """For each node with ranges, a bit for each byte that it can start with.

    The lexer commits itself at that byte. Each range of tokens has a bit above the bytes' bits.
    """
    masks: dict[Node, int] = defaultdict(int)
    token_bits: dict[int, int] = {}
    for node in nodes:
        for first, last in node.ranges:
            if node.kind == "tokens":
                masks[node] |= 1 << token_bits.setdefault(first, 256 + len(token_bits))
            else:
                masks[node] |= (2 << chr(last).encode()[0]) - (1 << chr(first).encode()[0])
    return masks


def _check_negated_tokens(leaves: list[Node]) -> None:
    """llguidance would give every token to the reference, so the text could never be matched."""
    if any(leaf.negated for leaf in leaves) and any(leaf.kind == "characters" for leaf in leaves):
        raise GrammarError(
            "is not supported: !<token> and text are both possible at one place. "
            "Put a token reference between them, as in !</think>* </think>."
        )
