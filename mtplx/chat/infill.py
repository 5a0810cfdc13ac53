"""Fill-in-the-middle: the prompt that asks a model for the code between a prefix and a suffix."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from mtplx.models.tokenizer import Tokenizer
from mtplx.types import ContextError, LineLimits

# The request gives no name for the project or for the file that is being edited.
PROJECT_LINE, CURRENT_FILE_LINE = "project\n", "filename\n"
# Qwen and DeepSeek have control tokens of this form that their tokenizers do not mark as special.
CONTROL_TOKEN = re.compile(r"<[|｜].+[|｜]>")
# No vocabulary merges this with what follows it, so it can absorb SentencePiece's leading space.
SENTINEL = "☺"


class ContextFile(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A request for the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    files: tuple[ContextFile, ...] = ()  # other files of the project, the least relevant first
    line_limits: LineLimits = field(default_factory=LineLimits)
    only_prefills: bool = False  # no reply is wanted: it prepares the prefix cache for later ones


class InfillPrompt(NamedTuple):
    tokens: list[int]
    dropped_files: int  # those that did not fit


class Spelling(NamedTuple):
    """What one family of models calls its tokens. A model needs only the first three."""

    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first and the reply continues the prefix
    ends: tuple[str, ...] = ()  # padding and the end of a text
    separators: tuple[str, ...] = ()  # between files; a model has at most one of them
    project: str | None = None


SPELLINGS = {
    "Qwen and CodeGemma": Spelling(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ends=("<|fim_pad|>", "<|endoftext|>", "<eos>"),
        separators=("<|file_sep|>", "<|file_separator|>"),
        project="<|repo_name|>",
    ),
    "StarCoder and Granite": Spelling(
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        ends=("<fim_pad>", "<|endoftext|>", "<|end_of_text|>"),
        separators=("<file_sep>",),
        project="<repo_name>",
    ),
    "SantaCoder": Spelling(
        "<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<fim-pad>", "<|endoftext|>")
    ),
    "DeepSeek": Spelling(
        "<｜fim▁begin｜>",
        "<｜fim▁hole｜>",
        "<｜fim▁end｜>",
        ends=("<｜end▁of▁sentence｜>", "<|EOT|>"),
    ),
    "GLM": Spelling(
        "<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", ends=("<|endoftext|>",)
    ),
    "Code Llama": Spelling("▁<PRE>", "▁<SUF>", "▁<MID>", ends=("▁<EOT>",)),
    "Codestral": Spelling("[PREFIX]", "[SUFFIX]", None, ends=("[MIDDLE]",)),
}


class CodeEncoder:
    """Tokenizes a user's code, in which the spelling of a control token is ordinary text."""

    def __init__(self, tokenizer: Tokenizer, markers: frozenset[int]) -> None:
        import tokenizers

        backend = tokenizer.backend
        self._plain = tokenizers.Tokenizer(backend.model)  # shared, not copied
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        # Some added tokens are text, such as runs of spaces. They may get other ids in the copy.
        kept = {
            token: added
            for token, added in backend.get_added_tokens_decoder().items()
            if not (added.special or token in markers or CONTROL_TOKEN.fullmatch(added.content))
        }
        self._plain.add_tokens(list(kept.values()))
        self._ids = {self._plain.token_to_id(added.content): token for token, added in kept.items()}
        self._adds_space = self._plain.encode("x").tokens[0].startswith("▁")

    def _encode(self, text: str) -> list[int]:
        # Unlike `encode`, `encode_batch_fast` releases the GIL.
        (encoding,) = self._plain.encode_batch_fast([text])
        return [self._ids.get(token, token) for token in encoding.ids]

    def encode_start(self, text: str) -> list[int]:
        """With the space that SentencePiece puts at the start of a text. The tokenizers library
        may leave it out before an indented line, which would then lose a space."""
        return self.encode_continuation(f" {text}" if text and self._adds_space else text)

    def encode_continuation(self, text: str) -> list[int]:
        """Without that space."""
        if not self._adds_space:
            return self._encode(text)
        return self._encode(SENTINEL + text)[len(self._encode(SENTINEL)) :]


class InfillFormat:
    """One model's tokens for fill-in-the-middle, and the order that it was trained on."""

    def __init__(self, tokenizer: Tokenizer, spelling: Spelling) -> None:
        self._tokenizer = tokenizer
        self._start = tokenizer.encode("")  # the beginning-of-text token, if the model has one
        self._prefix = _ids(tokenizer, spelling.prefix)
        self._suffix = _ids(tokenizer, spelling.suffix)
        self._middle = _ids(tokenizer, spelling.middle)
        self._separator = _ids(tokenizer, *spelling.separators)[:1]
        self._project = _ids(tokenizer, spelling.project) if self._separator else []
        markers = self._prefix + self._suffix + self._middle + self._separator + self._project
        # A model that writes any marker has left the gap.
        self.end_tokens = frozenset(markers + _ids(tokenizer, *spelling.ends))

    @functools.cached_property
    def _code(self) -> CodeEncoder:
        return CodeEncoder(self._tokenizer, self.end_tokens)

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "InfillFormat | None":
        """None if the model has no tokens for fill-in-the-middle."""
        for spelling in SPELLINGS.values():
            needed = [name for name in (spelling.prefix, spelling.suffix, spelling.middle) if name]
            if len(_ids(tokenizer, *needed)) == len(needed):
                return cls(tokenizer, spelling)
        return None

    def encode(self, infill: Infill, window: int, reply_tokens: int) -> InfillPrompt:
        """The prompt, with as many of the last context files as leave room for `reply_tokens` in
        the context `window`. The prefix and the suffix are never cut."""
        self._tokenizer.check_size(infill.prefix + infill.suffix, window)
        prefix = self._prefix + self._code.encode_start(infill.prefix)
        suffix = self._suffix + self._code.encode_continuation(infill.suffix)
        gap = prefix + suffix + self._middle if self._middle else suffix + prefix
        if infill.only_prefills and not (infill.prefix or infill.suffix):
            gap = gap[:1]  # later prompts differ from here on, so a snapshot is of most use here
        opening = self._headed(self._project, PROJECT_LINE)
        closing = self._headed(self._separator, CURRENT_FILE_LINE)
        room = window - reply_tokens - len(self._start + opening + closing + gap)
        files = self._files_that_fit(infill.files, room, window)
        context = [token for file in files for token in file]
        tokens = self._start + (opening + context + closing if files else []) + gap
        return InfillPrompt(tokens, len(infill.files) - len(files))

    def _headed(self, marker: list[int], text: str) -> list[int]:
        """`text` after its marker, or nothing if the model lacks the marker."""
        return marker + self._code.encode_continuation(text) if marker else []

    def _files_that_fit(
        self, files: tuple[ContextFile, ...], room: int, window: int
    ) -> list[list[int]]:
        encoded = []
        for file in reversed(files):
            text = f"{file.name}\n{file.text}" + ("" if self._separator else "\n\n")
            try:
                self._tokenizer.check_size(text, window)
            except ContextError:
                break
            tokens = self._separator + self._code.encode_continuation(text)
            room -= len(tokens)
            if room < 0:
                break
            encoded.append(tokens)
        return encoded[::-1]


def _ids(tokenizer: Tokenizer, *names: str | None) -> list[int]:
    """The ids of those of the tokens that the vocabulary has."""
    found = (tokenizer.backend.token_to_id(name) for name in names if name)
    return [token for token in found if token is not None]
