"""Random GBNF grammars, and a plain recogniser for them that shares nothing with the product."""

import functools

ALPHABET = "abéè"  # the last two start with the same byte
CLASSES = {"[ab]": "ab", "[^a]": "béè", ".": ALPHABET, "[b-é]": "béè", "[aè]": "aè"}
REPETITIONS = {
    "*": (0, 99), "+": (1, 99), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 99),
}  # fmt: skip
NAMES = ["root", "start", "X-1"]


def random_expression(random, depth):
    kinds = ["text", "text", "class", "rule", "rule"] + ["all", "all", "any", "repeat"] * depth
    kind = random.choice(kinds)
    if kind == "text":
        return kind, "".join(random.choices(ALPHABET, k=random.choice([0, 1, 1, 1, 2, 3])))
    if kind == "class":
        return kind, random.choice(list(CLASSES))
    if kind == "rule":
        reference = kind, random.choice(NAMES)
        # A character in front keeps most grammars free of left recursion.
        guarded = "all", (("text", random.choice(ALPHABET)), reference)
        return random.choice([reference, guarded, *[("any", (guarded, ("text", "b")))] * 4])
    if kind == "repeat":
        return kind, (random_expression(random, depth - 1), random.choice(list(REPETITIONS)))
    return kind, tuple(random_expression(random, depth - 1) for _ in range(random.randint(2, 3)))


def random_rules(random):
    return {name: random_expression(random, random.randint(1, 3)) for name in NAMES}


def written(expression):
    kind, value = expression
    if kind == "text":
        return f'"{value}"'
    if kind == "repeat":
        return f"({written(value[0])}){value[1]}"
    if kind in ("all", "any"):
        return "(" + (" " if kind == "all" else " | ").join(map(written, value)) + ")"
    return value


def as_gbnf(rules):
    return "".join(f"{name} ::= {written(body)}\n" for name, body in rules.items())


def sentences(rules, longest):
    """Every sentence over ALPHABET of up to `longest` characters, as a least fixed point."""

    def join(starts, ends):
        by_room = [[end for end in ends if len(end) <= room] for room in range(longest + 1)]
        return {start + end for start in starts for end in by_room[longest - len(start)]}

    def language(expression):
        kind, value = expression
        if kind == "text":
            return {value}
        if kind == "class":
            return set(CLASSES[value])
        if kind == "rule":
            return known[value]
        if kind == "any":
            return set().union(*map(language, value))
        if kind == "all":
            return functools.reduce(join, map(language, value), {""})
        once, (least, most) = language(value[0]), REPETITIONS[value[1]]
        power, found = {""}, set()
        for count in range(min(most, longest + least) + 1):
            found |= power if count >= least else set()
            power = join(power, once)
        return found

    known = {name: set() for name in rules}
    while (grown := {name: language(body) for name, body in rules.items()}) != known:
        known = grown
    return known["root"]
