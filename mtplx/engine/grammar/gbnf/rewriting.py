"""Refuses the grammars that cannot work, and simplifies the others without changing a sentence."""

from mtplx.engine.grammar.gbnf.nodes import (
    Node,
    choice,
    leading_children,
    reachable,
    rules_in_cycles,
    sequence,
    shortest_lengths,
)
from mtplx.engine.grammar.graphs import longest_path
from mtplx.engine.grammar.limits import (
    MAX_GRAMMAR_DEPTH,
    MAX_GRAMMAR_LENGTH,
    GrammarError,
    check_limit,
)

TAIL_SEARCH_DEPTH = 16


def simplified(rules: dict[str, Node]) -> Node:
    """The root rule, with no part that matches nothing and with tail recursion as loops."""
    nodes, root = reachable(*rules.values()), rules["root"]
    _check_depth(nodes)
    lengths = shortest_lengths(nodes)
    if cyclic := rules_in_cycles({node: leading_children(node, lengths) for node in nodes}):
        raise GrammarError(
            f"is not valid: the rule {cyclic[0].name[:100]!r} is left recursive. "
            "Write the repetition with * or +."
        )
    if root not in lengths:
        raise GrammarError("is not valid: no text matches 'root', so a reply could never end.")
    # llguidance works out all the text that a grammar forces before it makes a mask.
    check_limit(max(lengths.values()), MAX_GRAMMAR_LENGTH, "characters in a rule's shortest match")
    for node in nodes:
        _remove_dead_ends(node, lengths)
    for node in reachable(root):
        if node.kind == "rule":
            _replace_tail_recursion(node)
    return root


def _check_depth(nodes: list[Node]) -> None:
    edges = {node: node.children for node in nodes}
    depth = longest_path(edges, dict.fromkeys(nodes, 1))
    check_limit(depth, MAX_GRAMMAR_DEPTH, "levels of rules, groups and repetitions")


def _remove_dead_ends(node: Node, lengths: dict[Node, int]) -> None:
    if node not in lengths:
        return
    if node.kind == "choice":
        node.children = [child for child in node.children if child in lengths]
    elif node.kind == "repeat" and node.children[0] not in lengths:
        node.kind, node.children = "sequence", []


def _replace_tail_recursion(rule: Node) -> None:
    """Rewrite `x ::= a x | b` as `x ::= a* b`. Each level of recursion slows llguidance."""
    loop, end = _split_at_tail(rule.children[0], rule, TAIL_SEARCH_DEPTH)
    if loop and end:
        rule.children = [sequence([Node("repeat", [loop]), end])]


def _split_at_tail(node: Node, rule: Node, depth: int) -> tuple[Node | None, Node | None]:
    """`loop` and `end` such that `node` is `loop rule | end`. None matches nothing."""
    if node is rule:
        return sequence([]), None
    if depth == 0 or node.kind == "rule" or not node.children:
        return None, node
    if node.kind == "sequence":
        *start, last = node.children
        loop, end = _split_at_tail(last, rule, depth - 1)
        if loop is None:
            return None, node
        return sequence([*start, loop]), sequence([*start, end]) if end else None
    if node.kind == "repeat" and (node.least, node.most) != (0, 1):
        return None, node
    options = node.children if node.kind == "choice" else [*node.children, sequence([])]
    parts = [_split_at_tail(option, rule, depth - 1) for option in options]
    loops, ends = [loop for loop, _ in parts if loop], [end for _, end in parts if end]
    if not loops:
        return None, node
    return choice(loops), choice(ends) if ends else None
