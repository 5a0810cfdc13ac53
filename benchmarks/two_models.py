"""Four clients alternate between two models, under a budget that holds only one. Linux only.

python benchmarks/two_models.py [BUDGET_GB] [REQUESTS]

It fails if a reply differs from what its model gives alone, or if memory exceeds the budget.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
from servers import mtplx_serve

MODELS = ("smollm2-360m", "smollm2-135m")
CLIENTS = 4
TOPICS = ("tides", "hash tables", "bread", "volcanoes", "chess openings")


class Question(NamedTuple):
    model: str
    topic: str
    seed: int


class Answer(NamedTuple):
    text: str
    seconds: float
    models_loaded: int


def ask(url: str, question: Question) -> Answer:
    message = {"role": "user", "content": f"Explain {question.topic} to a child."}
    body = {"model": question.model, "messages": [message], "seed": question.seed}
    started = time.perf_counter()
    response = httpx.post(
        f"{url}/v1/chat/completions",
        json=body | {"max_tokens": 32, "temperature": 0.8},
        timeout=600,
    )
    reply, seconds = response.raise_for_status().json(), time.perf_counter() - started
    assert reply["model"] == question.model
    loaded = httpx.get(f"{url}/stats", timeout=60).json()["model_loaded"]
    return Answer(reply["choices"][0]["message"]["content"], seconds, loaded)


def main(budget_gb: float, requests: int) -> None:
    per_client = [
        [
            Question(MODELS[(client + turn) % 2], TOPICS[turn % len(TOPICS)], seed=client)
            for turn in range(requests // CLIENTS)
        ]
        for client in range(CLIENTS)
    ]
    questions = [question for each in per_client for question in each]
    flags = [f"--model={name}" for name in MODELS]
    with mtplx_serve(*flags, f"--memory-budget={budget_gb}") as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = pool.map(lambda own: [ask(server.url, each) for each in own], per_client)
            answers = [answer for each in replies for answer in each]
        peak = server.megabytes("VmHWM")
    expected: dict[Question, str] = {}
    for name in MODELS:
        with mtplx_serve(f"--model={name}", "--generation-mode=ar") as server:
            expected |= {q: ask(server.url, q).text for q in set(questions) if q.model == name}
    pairs = list(zip(questions, answers, strict=True))
    for name in MODELS:
        waits = [answer.seconds for question, answer in pairs if question.model == name]
        median, longest = statistics.median(waits), max(waits)
        print(f"{name}: {len(waits)} replies, median {median:.1f} s, longest {longest:.1f} s")
    wrong = [question for question, answer in pairs if answer.text != expected[question]]
    print(f"Models loaded at once: at most {max(answer.models_loaded for answer in answers)}")
    print(f"Peak memory: {peak:.0f} MB of {budget_gb * 1000:.0f}")
    print(f"{len(wrong)} replies differ, among {len(set(expected.values()))} distinct texts")
    if wrong or peak > budget_gb * 1000:
        sys.exit(1)


if __name__ == "__main__":
    budget, count = [*sys.argv[1:], None, None][:2]
    main(float(budget or 0.75), int(count or 200))
