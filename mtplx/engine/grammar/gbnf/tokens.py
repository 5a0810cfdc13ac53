"""Turns a grammar's token references into sets of ids."""

import itertools

from mtplx.engine.grammar.gbnf.nodes import Node, Ranges, without
from mtplx.engine.grammar.limits import MAX_TOKEN_RANGES, GrammarError, check_limit
from mtplx.models.tokenizer import Tokenizer

MAX_ID = 2**31


def resolve_tokens(references: list[Node], tokenizer: Tokenizer | None) -> None:
    """Set each reference's ranges to the ids that it matches.

    llguidance follows only the first reference that matches a token, so any two of these ranges
    are equal or disjoint. Without a tokenizer, each name stands for an id that no model has.
    """
    distinct = {(node.name, node.ranges, node.negated): node for node in references}
    count = sum(len(node.ranges) or 1 for node in distinct.values())
    check_limit(count, MAX_TOKEN_RANGES, "tokens or ranges of tokens")
    ids_by_name = _ids_by_name({node.name for node in references if node.name}, tokenizer)
    usable: Ranges = ((0, MAX_ID),)
    if tokenizer:
        everything = ((0, tokenizer.backend.get_vocab_size() - 1),)
        usable = without(everything, [(end, end) for end in tokenizer.end_tokens])
    matched = {key: _matched_ids(node, ids_by_name, usable) for key, node in distinct.items()}
    ranges = [each for ids in matched.values() for each in ids]
    cuts = sorted({cut for first, last in ranges for cut in (first, last + 1)})
    pieces = [(first, after - 1) for first, after in itertools.pairwise(cuts)]
    cut_up = {
        key: tuple(each for each in pieces if any(first <= each[0] <= last for first, last in ids))
        for key, ids in matched.items()
    }
    for node in references:
        node.ranges = cut_up[node.name, node.ranges, node.negated]


def _ids_by_name(names: set[str], tokenizer: Tokenizer | None) -> dict[str, int]:
    ids = {}
    for index, name in enumerate(sorted(names)):
        tokens = tokenizer.encode(name, special_tokens=False) if tokenizer else [MAX_ID - index]
        if len(tokens) != 1:
            raise GrammarError(f"is not valid: {name[:100]!r} is not one token.")
        ids[name] = tokens[0]
    return ids


def _matched_ids(reference: Node, ids_by_name: dict[str, int], usable: Ranges) -> Ranges:
    named = reference.ranges
    if reference.name:
        named = ((ids_by_name[reference.name], ids_by_name[reference.name]),)
    others = without(usable, named)
    matched = others if reference.negated else without(usable, others)
    if not matched:
        raise GrammarError(
            "is not valid: a token reference matches only end tokens or ids that the model lacks. "
            "A reply ends by itself where the grammar is complete."
        )
    return matched
