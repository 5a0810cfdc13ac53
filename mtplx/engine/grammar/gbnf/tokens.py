"""Turns a grammar's token references into sets of ids."""

import itertools

from mtplx.engine.grammar.gbnf.nodes import Node, Ranges, without
from mtplx.engine.grammar.limits import MAX_TOKEN_RANGES, GrammarError, check_limit
from mtplx.models.tokenizer import Tokenizer


def token_ranges(references: list[Node], tokenizer: Tokenizer | None) -> dict[Node, Ranges]:
    """The ids that each reference matches. Without a tokenizer, each stands for id 0.

    llguidance follows only the first reference that matches a token, so any two of these ranges
    are equal or disjoint.
    """
    distinct = {(node.name, node.ranges, node.negated): node for node in references}
    count = sum(len(node.ranges) or 1 for node in distinct.values())
    check_limit(count, MAX_TOKEN_RANGES, "tokens or ranges of tokens")
    if tokenizer is None:
        return dict.fromkeys(references, ((0, 0),))
    matched = {key: _matched_ids(node, tokenizer) for key, node in distinct.items()}
    ranges = [each for ids in matched.values() for each in ids]
    cuts = sorted({cut for first, last in ranges for cut in (first, last + 1)})
    pieces = [(first, after - 1) for first, after in itertools.pairwise(cuts)]
    cut_up = {
        key: tuple(each for each in pieces if any(first <= each[0] <= last for first, last in ids))
        for key, ids in matched.items()
    }
    return {node: cut_up[node.name, node.ranges, node.negated] for node in references}


def _matched_ids(reference: Node, tokenizer: Tokenizer) -> Ranges:
    named = reference.ranges
    if reference.name:
        tokens = tokenizer.encode(reference.name, special_tokens=False)
        if len(tokens) != 1:
            raise GrammarError(f"is not valid: {reference.name[:100]!r} is not one token.")
        named = ((tokens[0], tokens[0]),)
    everything = ((0, tokenizer.backend.get_vocab_size() - 1),)
    usable = without(everything, [(end, end) for end in tokenizer.end_tokens])
    others = without(usable, named)
    matched = others if reference.negated else without(usable, others)
    if not matched:
        raise GrammarError(
            "is not valid: a token reference matches only end tokens or ids that the model lacks. "
            "A reply ends by itself where the grammar is complete."
        )
    return matched
