"""The three kinds of work that benchmarks/learning.py gives a server to learn from.

Each kind has a seeded stream of distinct prompts to learn from, and another of unseen prompts.
The two share no complaint, product, question about the database or source file, so a head gains
nothing on the unseen prompts by memorising a reply. No head is trained or tuned on these prompts,
except by the server under test.
"""

import ast
import importlib.util
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from mtplx.forge import templates
from mtplx.types import Message

Item = TypeVar("Item")

UNSEEN_EVERY = 4
CODEBASE = "matplotlib"
FUNCTION_CHARACTERS = range(140, 380)  # long enough to discuss, and short beside the answer


SHOP = (
    "You answer customer emails for Fellside Outdoor, an online camping shop. Returns are free "
    "within 30 days, refunds take 5 working days, delivery takes 2 to 4 days, and the warranty "
    "lasts two years. Write a friendly, complete reply."
)
CUSTOMERS = templates.items("""
    Amira; Ben; Carlos; Dana; Elif; Farid; Grace; Hugo; Ines; Jun; Kofi; Lena; Marek; Nora; Oscar;
    Priya; Quentin; Rosa; Sven; Tariq; Uma; Viktor; Wendy; Yusuf; Zoe; Alan; Bea; Chen""")
PRODUCTS = templates.items("""
    two-person tent; sleeping bag; rain jacket; head torch; gas stove; 40-litre rucksack; hammock;
    camping chair; water filter; fleece; air mattress; cool box; compass; down vest; lantern;
    solar charger; tarp; kettle; dry bag; folding table; child carrier; GPS watch; flask; bivvy""")
COMPLAINTS = templates.items("""
    My {product} has still not arrived after {days} days.;
    The {product} came with a tear in it.;
    You sent me a {other}, but I ordered a {product}.;
    I was charged twice for the {product}.;
    Can I swap my {product} for a {other}?;
    I sent the {product} back {days} days ago and have had no refund.;
    Please cancel the {product}, as our trip is off.;
    The {product} broke the second time I used it.;
    I have moved house. Can the {product} go to my new address?;
    How should I clean and store the {product}?;
    Tracking says that my {product} was delivered, but nothing is here.;
    The {product} is much smaller than it looked in the photos.;
    My discount code was refused when I bought the {product}.;
    When will the {product} be back in stock?;
    There were no instructions in the box with the {product}.;
    I need the {product} by Friday. Is there a faster way to ship it?;
    The {product} went on sale a day after I paid. Can I have the difference?;
    Is the {product} good enough for winter in Scotland?;
    I was given the {product} as a present and have no receipt. Can I return it?;
    Only the {product} was in the parcel, and the {other} was missing.;
    Could you send me an invoice for the {product} in my company's name?;
    My {product} smells strongly of chemicals. Is that normal?;
    I bought the {product} last year and a part has snapped off. Do you sell spares?;
    The courier left my {product} out in the rain.;
    Do you deliver to Norway? I would like another {product}.;
    I love the {product}! What would you recommend to go with it?;
    I cannot log in to see where my {product} is.;
    The return label for the {product} will not print.;
    The {product} looks as if someone has used it before.;
    Our scout group wants {days} more of the {product}. Is there a bulk price?;
    I have written twice about my faulty {product} and nobody has answered.;
    The colour of the {product} is not the one that I picked.;
    My card was declined for the {product}, though it works elsewhere.;
    My dog chewed the {product}. Does the warranty cover that?;
    Can you add a {other} to my order before the {product} ships?;
    I never got a confirmation email for the {product}.;
    I have had the {product} for six weeks, unused. Is it too late to send it back?;
    What is the {product} made of? I have a latex allergy.;
    My refund for the {product} was {days} pounds short.;
    Can I collect the {product} in person?;
    The {product} is heavier than your website says.;
    I ordered the {product} twice by mistake.;
    Could you gift-wrap the {product} and leave out the price?;
    The replacement {product} has the same fault as the first.;
    I had to pay customs on the {product}, and nobody warned me.;
    Please delete my account once the {product} has been delivered.;
    Which would you take on a week's hike, the {product} or the {other}?;
    I paid for the {product} with a gift card. How would a refund work?""")

SCHEMA = """\
Write a SQL query for the user's request, and explain it briefly. The tables are:
patients(id, name, city, born, insurer)
doctors(id, name, specialty, hired)
visits(id, patient_id, doctor_id, day, minutes, fee, status)
prescriptions(id, visit_id, drug, dose_mg, refills)"""
VALUES = {
    "city": templates.items(
        "Leeds; Bristol; Derby; York; Cardiff; Dundee; Exeter; Hull; Bath; Luton"
    ),
    "specialty": templates.items("cardiology; dermatology; neurology; radiology; surgery; urology"),
    "drug": templates.items(
        "amoxicillin; metformin; ibuprofen; warfarin; insulin; statins; codeine"
    ),
    "insurer": templates.items("Aviva; Bupa; Cigna; Allianz; Vitality"),
    "status": templates.items("cancelled; missed; completed; booked"),
    "year": [str(year) for year in range(2012, 2026)],
    "few": [str(number) for number in range(2, 13)],
    "many": [str(number) for number in range(20, 200, 5)],
}
REQUESTS = templates.items("""
    List the patients in {city} who were born before {year}.;
    How many visits were {status} in {year}?;
    Which {few} doctors earned the most in fees in {year}?;
    What is the average length of a {specialty} visit in {year}?;
    Find patients from {city} who have been prescribed {drug}.;
    Show the total fees for each month of {year}.;
    Which {specialty} doctors were hired after {year}?;
    Who had more than {few} {status} visits?;
    Count the {insurer} patients in each city, leaving out cities with under {many}.;
    What is the highest dose of {drug} that each doctor prescribed in {year}?;
    Find the patients with {insurer} who have not visited since {year}.;
    Rank the specialties by the number of patients from {city} that they saw in {year}.;
    Raise the fee of every booked {specialty} visit by {few} percent.;
    Delete the {status} visits from before {year}.;
    Which drugs were prescribed more than {many} times in {year}?;
    Give me the latest visit of each {insurer} patient in {city}.;
    What share of {specialty} visits were {status}?;
    Show visits of over {many} minutes in {year}, with the patient's and doctor's names.;
    Which doctors in {specialty} have never prescribed {drug}?;
    How much did we bill {insurer} in {year}?;
    Find patients who saw at least {few} different doctors in {year}.;
    What is the average age of the patients in {city} who take {drug}?;
    List prescriptions of {drug} with more than {few} refills, newest first.;
    Which day of the week had the most {status} visits in {year}?;
    Compare the revenue of {specialty} in {year} with the year before.;
    Move all {insurer} patients in {city} to no insurer.;
    Show the {few} longest visits of patients from {city}.;
    Which visits in {year} cost more than {many} and led to no prescription?;
    Make a view of the {status} visits in {specialty}.;
    Find patients in {city} with {insurer} who share a name and a date of birth.;
    Give a running total of the {specialty} fees by day in {year}.;
    How many new patients from {city} had their first visit in {year}?;
    Which {specialty} doctors charged more than the average fee in {year}?;
    For each insurer, count the prescriptions of {drug} above {many} mg.;
    Who saw a {specialty} doctor twice within {few} days?;
    What were the lowest and highest fees for {insurer} patients in {year}?;
    Add a doctor in {specialty} who was hired on 1 March {year}.;
    Show the {few} most common drugs among patients born after {year}.;
    How many minutes did each {specialty} doctor spend with {insurer} patients?;
    Find the second most expensive visit of each doctor hired before {year}.;
    Which cities have no patient on {drug} with {insurer}?;
    Set the refills to {few} for every prescription of {drug}.;
    Break down the visits of {year} by status for patients in {city}.;
    List the doctors who have treated over {many} patients from {city}.;
    What was the fee per minute in each specialty in {year}?;
    Which patients were given {drug} by more than {few} doctors?;
    Show each {insurer} patient's total spending in {year}, including those with none.;
    How many prescriptions does a {specialty} visit in {year} have on average?""")

QUESTIONS = templates.items("""
    What is this function for?; Walk me through this code.; Could this be written more simply?;
    Which edge cases does this miss?; Write a unit test for this.; Document this function.;
    Show me an example of how to use this.; What does this return, and what does it change?;
    I think that there is a bug here. Where should I look?; Add type hints and explain them.""")


def _share(items: Sequence[Item], unseen: bool) -> list[Item]:
    """Every fourth item if `unseen`, and otherwise the rest."""
    return [item for n, item in enumerate(items, 1) if (n % UNSEEN_EVERY == 0) == unseen]


def _shuffled_forever(items: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    while True:
        yield from rng.sample(items, len(items))


def _support(rng: random.Random, unseen: bool) -> Iterator[str]:
    for complaint in _shuffled_forever(_share(COMPLAINTS, unseen), rng):
        product, other = rng.sample(_share(PRODUCTS, unseen), 2)
        text = complaint.format(product=product, other=other, days=rng.randint(6, 25))
        customer = rng.choice(_share(CUSTOMERS, unseen))
        yield f"From {customer}, order {rng.randint(10_000, 99_999)}: {text}"


def _sql(rng: random.Random, unseen: bool) -> Iterator[str]:
    for request in _shuffled_forever(_share(REQUESTS, unseen), rng):
        yield request.format(**{name: rng.choice(values) for name, values in VALUES.items()})


def _short_functions(path: Path) -> Iterator[str]:
    """Docstrings are left out, or the answers would quote them."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef):
            if ast.get_docstring(node):
                node.body = node.body[1:]
            if node.body and len(source := ast.unparse(node)) in FUNCTION_CHARACTERS:
                yield source


def _codebase(rng: random.Random, unseen: bool) -> Iterator[str]:
    spec = importlib.util.find_spec(CODEBASE)
    assert spec and spec.origin, f"{CODEBASE} is one of mtplx's dependencies."
    root = Path(spec.origin).parent
    paths = [path for path in sorted(root.rglob("*.py")) if path.parent.name != "tests"]
    functions = [(path, text) for path in _share(paths, unseen) for text in _short_functions(path)]
    for path, text in _shuffled_forever(functions, rng):
        name = path.relative_to(root.parent)
        yield f"This is in {name}:\n```python\n{text}\n```\n{rng.choice(QUESTIONS)}"


class Work(NamedTuple):
    is_broad: bool
    system: str | None
    questions: Callable[[random.Random, bool], Iterator[str]]

    def prompts(self, *, unseen: bool) -> Iterator[list[Message]]:
        """Distinct conversations. The stream ends only when it no longer finds new ones."""
        system: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        questions, asked = self.questions(random.Random(0), unseen), set[str]()
        while new := [text for text in itertools.islice(questions, 1000) if text not in asked]:
            for text in dict.fromkeys(new):
                yield [*system, {"role": "user", "content": text}]
            asked.update(new)


KINDS = {
    "support": Work(is_broad=False, system=SHOP, questions=_support),
    "sql": Work(is_broad=False, system=SCHEMA, questions=_sql),
    "codebase": Work(is_broad=True, system=None, questions=_codebase),
}
