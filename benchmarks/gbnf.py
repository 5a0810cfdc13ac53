"""Check that sentences derived at random from GBNF grammars are accepted, and time their masks.

python benchmarks/gbnf.py FOLDER_OF_GRAMMARS TOKENIZER_FOLDER [SENTENCES]
"""

import random
import statistics
import sys
import time
from pathlib import Path

from mtplx.engine.grammar import Matcher
from mtplx.engine.grammar.gbnf.nodes import Node, reachable, shortest_lengths
from mtplx.engine.grammar.gbnf.parser import parse
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import Grammar

LENGTH = 150  # past this many characters, a derivation takes the shortest way to its end


def derive(root: Node, chance: random.Random) -> str:
    """A sentence of the grammar as it was parsed, before any rewriting."""
    lengths = shortest_lengths(reachable(root))
    text, pending = "", [root]
    while pending:
        node, must_end = pending.pop(), len(text) > LENGTH
        if node.kind == "characters":
            first, last = chance.choice(node.ranges)
            text += chr(chance.randint(first, chance.choice([last, min(last, first + 64)])))
        elif node.kind == "choice":
            shortest = min(node.children, key=lengths.__getitem__)
            pending.append(shortest if must_end else chance.choice(node.children))
        elif node.kind == "repeat":
            count = node.least + (0 if must_end else chance.randint(0, 4))
            pending += node.children * min(count, node.most or count)
        else:
            pending += reversed(node.children)
    return text


def follow(matcher: Matcher, tokens: list[int], end: int, seconds: list[float]) -> bool:
    """Whether each token is in its mask and is taken, and the reply can then end."""
    for token in [*tokens, end]:
        start = time.thread_time()
        allowed = matcher.allowed()
        seconds.append(time.thread_time() - start)
        # Where text is forced, the mask holds one way to spell it, and `advance` takes any.
        if token != end and not (allowed[token] or matcher.forced()):
            return False
        if token != end and not matcher.advance(token):
            return False
    return bool(allowed[end])


def main(grammars: str, tokenizer_folder: str, count: str = "200") -> None:
    tokenizer = Tokenizer.load(Path(tokenizer_folder), None)
    size, end = tokenizer.backend.get_vocab_size(), min(tokenizer.end_tokens)
    for path in sorted(Path(grammars).glob("*.gbnf")):
        grammar = Grammar("gbnf", path.read_text(encoding="utf-8"))
        root, chance = parse(grammar.text)["root"], random.Random(0)
        seconds: list[float] = []
        accepted = skipped = 0
        for _ in range(int(count)):
            # SmolLM2 has no token for a few control characters, so it cannot write them at all.
            while (
                tokenizer.decode(tokens := tokenizer.encode(text := derive(root, chance), False))
                != text
            ):
                skipped += 1
            accepted += follow(Matcher(grammar, tokenizer, size), tokens, end, seconds)
        print(
            f"{path.name}: {accepted} of {count} accepted and can end ({skipped} more had no "
            f"tokens); a mask takes {statistics.mean(seconds) * 1000:.2f} ms on average, "
            f"{max(seconds) * 1000:.1f} ms at most"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
