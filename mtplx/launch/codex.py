"""Codex, through OpenAI's Responses API."""

import json
from collections.abc import Sequence

from mtplx.launch.client import KEY_VARIABLE, Client, Connection, Invocation


def configure(connection: Connection, arguments: Sequence[str]) -> Invocation:
    settings = {
        "model": connection.model,
        "review_model": connection.model,
        "model_context_window": connection.context_window,
        "model_provider": "mtplx",
        "model_providers.mtplx.name": "mtplx",
        "model_providers.mtplx.base_url": f"{connection.url}/v1",
        "model_providers.mtplx.wire_api": "responses",
        "model_providers.mtplx.env_key": KEY_VARIABLE,
        "web_search": "disabled",  # OpenAI's servers run that tool
    }
    overrides = []
    for key, value in settings.items():  # JSON's strings and integers are also TOML's
        overrides += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return Invocation([*overrides, *_overrides_first(arguments)])


def _overrides_first(arguments: Sequence[str]) -> list[str]:
    """Move the user's -c options to the front.

    Given one after a subcommand, Codex drops all of those before it, and so would call OpenAI.
    """
    overrides: list[str] = []
    others: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            others += [argument, *remaining]
        elif argument in ("-c", "--config"):
            overrides += [argument, next(remaining, "")]
        elif argument.startswith(("-c", "--config=")):
            overrides.append(argument)
        else:
            others.append(argument)
    return overrides + others


CODEX = Client(
    title="Codex",
    install_command="npm install -g @openai/codex",
    prompt_tokens=12000,
    min_context_window=24576,
    configure=configure,
)
