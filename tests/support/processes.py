"""The environment for a subprocess whose results are compared with the test's own."""

import os
from pathlib import Path

CPU_ONLY = Path(__file__).with_name("cpu_only")


def cpu_environment(**variables):
    """This process's environment and `variables`, set up so that MLX runs on the CPU.

    The tests themselves run on the CPU. On a Mac a subprocess would use the GPU, which rounds
    differently and so may choose other tokens.
    """
    folders = [str(CPU_ONLY)]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(folders)}
