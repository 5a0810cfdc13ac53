"""Train a head for SmolLM2 on an NVIDIA GPU. It needs PyTorch, and not mtplx.

python -m recipes.train --target FOLDER --prompts prompts.json --rounds 40 --out head.safetensors

In each round the target model writes new conversations, and the head trains on them and on those of
the round before. Their hidden states never leave the GPU.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from recipes.benchmark_subjects import asks_about_one
from recipes.distil import Distiller, Settings
from recipes.head import Head
from recipes.target import Conversations, Target

CONVERSATION_TOKENS = 512
BATCH_CONVERSATIONS = 32
PASSES = 2  # over each conversation, in consecutive rounds


def rounds_of(target: Target, prompts: list[list[int]], size: int) -> Iterator[Conversations]:
    """`size` new conversations at a time, less those that touch on the benchmarks."""
    endless = itertools.cycle(prompts)
    while True:
        written = target.converse(list(itertools.islice(endless, size)), CONVERSATION_TOKENS)
        texts = target.tokenizer.decode_batch(written.tokens.tolist(), skip_special_tokens=False)
        kept = [row for row, text in enumerate(texts) if not asks_about_one(text)]
        written = written.select(torch.tensor(kept))
        yield written


def batches_of(data: Conversations) -> list[Tensor]:
    """Shuffled rows, in batches of one size so that the loss is compiled once."""
    rows = torch.randperm(len(data.tokens), device=data.tokens.device)
    return [some for some in rows.split(BATCH_CONVERSATIONS) if len(some) == BATCH_CONVERSATIONS]


def count_tokens(data: Conversations, vocabulary_size: int) -> Tensor:
    """For each token, the number of conversations whose replies have it."""
    is_used = data.tokens.new_zeros(len(data.tokens), vocabulary_size, dtype=torch.uint8)
    return is_used.scatter_reduce_(1, data.tokens, data.is_reply.byte(), "amax").sum(0).float()


def train(target: Target, head: Head, arguments: argparse.Namespace) -> None:
    started, vocabulary_size = time.monotonic(), target.config.vocab_size
    prompts = json.loads(arguments.prompts.read_text())["training"]
    source = rounds_of(target, prompts, arguments.conversations)
    recent = [next(source)]
    head.fit_norms(recent[0].select(batches_of(recent[0])[0]))
    distiller = Distiller(head, target, Settings())
    counts = target.embedding.new_zeros(vocabulary_size, dtype=torch.float32)
    conversations = tokens = trained_tokens = 0
    for number in range(arguments.rounds):
        if number:
            recent = recent[1 - PASSES :]
            recent.append(next(source))
        counts += count_tokens(recent[-1], vocabulary_size)
        conversations += len(recent[-1].tokens)
        tokens += int(recent[-1].is_reply.sum())
        trained_tokens += sum(int(data.is_reply.sum()) for data in recent)
        batches = [(age, rows) for age, data in enumerate(recent) for rows in batches_of(data)]
        random.shuffle(batches)
        unseen = []
        for index, (age, rows) in enumerate(batches):
            progress = (number + index / len(batches)) / arguments.rounds
            agreement = distiller.step(recent[age].select(rows), counts, progress)
            if age == len(recent) - 1:
                unseen.append(agreement)
        minutes = (time.monotonic() - started) / 60
        rates = ", ".join(f"{rate:.1%}" for rate in torch.stack(unseen).mean(0).tolist())
        print(
            f"Round {number + 1}, {minutes:.1f} min, {tokens:,} tokens: agree {rates}", flush=True
        )
        summary = {
            "aux_layers": target.aux_layers,
            "conversations": conversations,
            "tokens": tokens,
            "passes": trained_tokens / tokens,
            "minutes": minutes,
            "machine": torch.cuda.get_device_name() if counts.is_cuda else "a CPU",
        }
        weights = {name: weight.half() for name, weight in head.state_dict().items()}
        partial = arguments.out.with_suffix(".partial")
        save_file(weights | {"token_counts": counts}, partial, {"summary": json.dumps(summary)})
        partial.replace(arguments.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=Path, required=True, help="The model's own folder.")
    parser.add_argument("--prompts", type=Path, required=True, help="From recipes.prompts.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--conversations", type=int, default=2048, help="In each round.")
    parser.add_argument("--kv-heads", type=int, help="The default is the target model's number.")
    parser.add_argument("--mlp-width", type=int, help="The default is the target model's.")
    arguments = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    is_gpu = torch.cuda.is_available()  # a CPU is enough only for a trial
    device = torch.device("cuda" if is_gpu else "cpu")
    target = Target(arguments.target, device, torch.bfloat16 if is_gpu else torch.float32)
    kv_heads = arguments.kv_heads or target.config.num_key_value_heads
    head = Head(target, kv_heads, arguments.mlp_width or target.config.intermediate_size)
    train(target, head.to(device), arguments)


if __name__ == "__main__":
    main()
