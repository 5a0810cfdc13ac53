"""OpenAI's chat completions and completions APIs."""

from mtplx.server.openai.chat import ChatCompletions
from mtplx.server.openai.completions import Completions

__all__ = ["ChatCompletions", "Completions"]
