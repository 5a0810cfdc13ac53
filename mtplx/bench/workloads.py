"""Benchmark prompts. No head is trained on them, and the tuner does not see them."""

from mtplx.tuning.prompts import Prompt, interleave

CODE = [
    "Write a Python function that converts a Roman numeral to an integer.",
    "Write a Python class for a bank account with deposit, withdraw and transfer methods.",
    "Write a Python function that merges overlapping intervals.",
    "Write a JavaScript function that formats a number of seconds as hours, minutes and seconds.",
    "Implement run-length encoding and decoding in Python.",
    "Write a Python function that checks whether the brackets in an expression are balanced.",
]
PROSE = [
    "Why is the sky blue?",
    "Explain how tides work and why there are two a day.",
    "Write a short story about a lighthouse keeper's last night on the job.",
    "What are the pros and cons of working from home?",
    "Describe how the printing press changed Europe.",
    "Give me advice on how to sleep better.",
]
SOURCE = '''\
class Inventory:
    """Tracks how many of each product are in stock."""

    def __init__(self):
        self.stock = {}

    def add(self, product, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.stock[product] = self.stock.get(product, 0) + quantity

    def remove(self, product, quantity):
        available = self.stock.get(product, 0)
        if quantity > available:
            raise ValueError(f"only {available} of {product} left")
        self.stock[product] = available - quantity

    def low_stock(self, threshold):
        return sorted(name for name, count in self.stock.items() if count < threshold)

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.stock.items())]
        return "\\n".join(lines)
'''
_QUOTED = f"```python\n{SOURCE}```\n\n"
RECITAL = [f"{_QUOTED}Repeat the code above exactly."]
REFACTOR = [
    f"{_QUOTED}Rewrite the code above with the class renamed to Warehouse.",
    f"{_QUOTED}Rewrite the code above with type hints.",
]

JSON = [
    "Write a JSON array of four planets, each with its name, diameter and number of moons.",
    "Describe a pizza order as a JSON object with a customer, an address and three items.",
    "Give me a JSON configuration for a web server with logging, routes and a database.",
]

NEW_TEXT = interleave(code=CODE, prose=PROSE)
BY_KIND = {
    kind: [Prompt(kind, text) for text in texts]
    for kind, texts in {
        "code": CODE,
        "prose": PROSE,
        "recital": RECITAL,
        "refactor": REFACTOR,
        "json": JSON,
    }.items()
}
