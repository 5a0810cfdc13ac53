"""Check that 50 schema-constrained replies are valid, and measure the gain from forced spans."""

import itertools
import json
import sys
from dataclasses import replace
from typing import Any

import jsonschema

import mtplx
from mtplx.stats import Stats


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT, COUNT = (
    {"type": "string", "maxLength": 40},
    {"type": "integer", "minimum": 0, "maximum": 9999},
)
SCHEMAS = [
    record(name=TEXT, year_founded=COUNT, is_open={"type": "boolean"}),
    record(title=TEXT, keywords={"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}),
    record(summary=TEXT, sentiment={"enum": ["positive", "neutral", "negative"]}),
    record(name=TEXT, address=record(street=TEXT, city=TEXT, postal_code=COUNT)),
    record(items={"type": "array", "items": record(label=TEXT, quantity=COUNT), "maxItems": 2}),
]
SUBJECTS = "bakery museum library harbour cinema vineyard hospital bookshop stadium observatory"

if __name__ == "__main__":
    model = mtplx.load(*sys.argv[1:], seed=0, cache_prompt=False)
    totals, valid = {"head alone": Stats(), "head and grammar": Stats()}, 0
    cases = list(itertools.product(SUBJECTS.split(), SCHEMAS))
    for subject, schema in cases:
        prompt, options = (
            model.encode(f"Describe a {subject} as JSON."),
            model.options(json_schema=schema, depth=2),
        )
        alone = replace(options, speculation=model.options(depth=2).speculation)
        results = [model.generate_afresh(prompt, each) for each in (alone, options)]
        assert results[0].tokens == results[1].tokens
        valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(results[1].text))
        totals = {
            name: total + r.stats for (name, total), r in zip(totals.items(), results, strict=True)
        }
    print(f"{valid} of {len(cases)} validate")
    for name, total in totals.items():
        print(f"{name}: {total.tokens_per_forward:.2f} tokens a pass")
