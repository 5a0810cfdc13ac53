"""Write the beginnings of the conversations that a head is trained on.

python -m recipes.prompts --model HuggingFaceTB/SmolLM2-135M-Instruct --out prompts.json sources/*

Half are `mtplx forge`'s tasks. The others stop a few words into the user's turn, and the target
model writes the rest of the request itself, as in Magpie (Xu et al., 2024).
"""

import argparse
import json
import random
from pathlib import Path

import mtplx
from mtplx.forge import sources, templates
from mtplx.forge.job import NAMED_SOURCE_SHARE
from mtplx.forge.prompts import SYSTEM_SHARE, GeneratedPrompts
from mtplx.model import Model

MAX_TASK_TOKENS = 256  # half of a conversation
CODE_OPENINGS = templates.items("""
    Write a {language} function that; Write a Python function that; Write a Python function to;
    Write a {language} program that; Write a {language} class; Create a Python class;
    Implement a; Create a {language} function; Write a Python script that; Implement the;
    I need a {language} function that; In {language}, how do I; Write an SQL query;
    Write a bash script; Fix the bug in this {language} code:; Write {language} code to;
    Design a {language}; Given a; Write unit tests for; Return a JSON object""")
PROSE_OPENINGS = templates.items("""
    Why; Why do; How; How do I; How does; What; What are; What is; Explain; Explain why; Describe;
    Write a story about; Write an essay on; Write an email; Write a; Tell me about; Give me;
    Compare; Can you; I; I'm; My; Summarize; Rewrite; Should I; Who; List; Suggest""")


def unfinished_request(model: Model, rng: random.Random) -> list[int]:
    opening = templates.fill(rng.choice(rng.choice([CODE_OPENINGS, PROSE_OPENINGS])), rng)
    messages = [{"role": "user", "content": opening}]
    if rng.random() < SYSTEM_SHARE:
        messages.insert(0, {"role": "system", "content": rng.choice(templates.SYSTEM)})
    text = model.tokenizer.render(messages, None)
    return model.tokenizer.encode(text[: text.rindex("<|im_end|>")], special_tokens=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="Only its tokenizer is used.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", type=int, default=64_000)
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()

    model, rng = mtplx.load(arguments.model), random.Random(0)
    found = sources.read_sources(sources.check_folders(arguments.folders))
    tasks = map(GeneratedPrompts(model, found, NAMED_SOURCE_SHARE), range(arguments.tasks))
    training, held_out = [], []
    for task in tasks:
        if task.held_out:
            held_out.append(task.tokens)
        elif len(task.tokens) <= MAX_TASK_TOKENS:
            training += [task.tokens, unfinished_request(model, rng)]
    prompts = {"sources": sources.describe(found), "training": training, "held_out": held_out}
    arguments.out.write_text(json.dumps(prompts))


if __name__ == "__main__":
    main()
