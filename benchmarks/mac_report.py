"""Measure mtplx beside mlx-lm on this machine, and print a report to paste into an issue.

It takes the options that choose a model, such as --model. Its first step stores a tuned profile,
if the timings are conclusive.
"""

import subprocess
import sys

STEPS = {
    "Tuning": ["tune", "--retune"],
    "Health and kernels": ["doctor", "--kernels"],
    "Depth sweep": ["bench", "--harness", "depth-sweep"],
    "Beside mlx-lm": ["bench", "--harness", "peers"],
}

if __name__ == "__main__":
    report = []
    for title, arguments in STEPS.items():
        command = [sys.executable, "-m", "mtplx", *arguments, *sys.argv[1:]]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
        report.append(f"### {title}\n\n```\n{output.strip() or 'It failed; see above.'}\n```\n")
    print("\n".join(report))
