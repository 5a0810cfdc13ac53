"""A server without a model, for tests of processes. `install` makes it run in place of `serve`.

It prints what it was given. Its `--model` says what to do: crash, exit, hang or ignore-sigterm.
"""

import json
import os
import signal
import sys
import time

SITECUSTOMIZE = f"""
import runpy, sys
if "serve" in sys.orig_argv:
    runpy.run_path({__file__!r}, run_name="__main__")
"""


def install(folder, monkeypatch):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def main():
    from mtplx.background.listener import bind, listen
    from mtplx.background.registry import Registration

    arguments = sys.orig_argv[sys.orig_argv.index("serve") + 1 :]
    options = dict(argument.partition("=")[::2] for argument in arguments)
    listener = bind(options["--host"], int(options["--port"]))
    registration = Registration(listener, os.environ.get("MTPLX_API_KEY"))
    print(json.dumps({"arguments": arguments, "folder": os.getcwd(), "variables": {**os.environ}}))
    action = options.get("--model")
    if action == "crash":
        os.write(2, b"native \xff words\n")
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "exit":
        print("Error: No such model.")
        os._exit(1)
    if action == "ignore-sigterm":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if action != "hang":
        listen(listener)
        registration.set_ready()
    time.sleep(120)
    os._exit(0)


if __name__ == "__main__":
    main()
