"""Claude Code, through Anthropic's Messages API."""

import json
import os
from collections.abc import Sequence

from mtplx.launch.client import Client, Connection, Invocation

MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Variables that start like this choose another provider, or hold its credentials.
PROVIDER_PREFIXES = (
    "ANTHROPIC_",
    "CLAUDE_CODE_OAUTH_",
    "CLAUDE_CODE_USE_ANTHROPIC_",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)


def configure(connection: Connection, arguments: Sequence[str]) -> Invocation:
    limits = {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(connection.context_window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(connection.reply_tokens),
    }
    variables = {
        "ANTHROPIC_BASE_URL": connection.url,
        **dict.fromkeys(MODEL_VARIABLES, connection.model),
        **limits,
        # Claude Code then ignores the provider, address and keys in its settings files.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # Or a first run rewrites "opus" in the user's settings to the model with a 1M window.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
    }
    # For other variables the settings files override the environment, and this overrides them.
    settings = {"env": limits | connection.proxy_bypass()}
    return Invocation(
        arguments=["--settings", json.dumps(settings), *arguments],
        variables=variables,
        unset=[name for name in os.environ if name.startswith(PROVIDER_PREFIXES)],
        key_variable="ANTHROPIC_AUTH_TOKEN",
    )


CLAUDE_CODE = Client(
    title="Claude Code",
    install_command="npm install -g @anthropic-ai/claude-code",
    prompt_tokens=14000,
    min_context_window=49152,  # it compacts 13,000 tokens before the room for the reply
    configure=configure,
)
