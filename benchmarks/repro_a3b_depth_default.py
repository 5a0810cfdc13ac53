"""The depth sweep: tok/s and acceptance for plain decoding and depths 1 to 3.

On a Mac it defaults to Qwen3.6-35B-A3B, and elsewhere to the default pack. It takes the options of
`mtplx bench`.
"""

import os
import sys

from mtplx.cli import main
from mtplx.machine import this_machine

if __name__ == "__main__":
    if this_machine().metal:
        os.environ.setdefault("MTPLX_MODEL", "qwen-3.6-35b-a3b")
    main(["bench", "--harness", "depth-sweep", *sys.argv[1:]])
