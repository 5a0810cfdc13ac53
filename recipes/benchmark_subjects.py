"""The subjects of the benchmark prompts, which no shipped head may be trained on.

As a script, it deletes the files in the given folder that name one.
"""

import re
import sys
from pathlib import Path

SUBJECTS = re.compile(
    r"roman numeral|bank.?account|withdraw|(overlapping|merg\w+).{0,30}intervals"
    r"|hours.{0,10}minutes.{0,10}seconds|run.length|(balanced|valid).{0,60}(bracket|parenthes)"
    r"|(bracket|parenthes).{0,60}(balanced|valid)|sky.{0,30}blue|blue sky|\btides\b|lighthouse"
    r"|work\w* (from home|remotely)|remote work|printing press|gutenberg|\bsleep\b|insomnia",
    re.IGNORECASE | re.DOTALL,
)


def asks_about_one(conversation: str) -> bool:
    """Whether one of the user's turns, in ChatML, names a subject of the benchmarks."""
    turns = conversation.split("<|im_start|>")
    return any(SUBJECTS.search(turn) for turn in turns if turn.startswith("user"))


def delete_files_on_benchmark_subjects(folder: Path) -> None:
    for file in list(folder.rglob("*")):
        if file.is_file() and SUBJECTS.search(file.read_text(errors="replace").replace("_", " ")):
            file.unlink()


if __name__ == "__main__":
    delete_files_on_benchmark_subjects(Path(sys.argv[1]))
