"""Command-line flags, generated from the settings schema, with llama.cpp's spellings of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem

from mtplx.paths import PACKS
from mtplx.settings import parsers

LLAMA_CPP_HELP = (
    "llama.cpp's names for these options also work, such as --ctx-size and --temp. Its -ngl, "
    "-ngld, -fa, -cb and --jinja are accepted and do nothing."
)


def completer(metavar: str) -> Callable[..., list[CompletionItem]]:
    """A shell completion callback for a flag, based on the metavar that its help shows."""

    def complete(context: click.Context, parameter: object, typed: str) -> list[CompletionItem]:
        words = metavar.split("|") if "|" in metavar else []
        if metavar == "NAME":
            words = sorted(path.parent.name for path in PACKS.glob("*/pack.toml"))
        found = [CompletionItem(w) for w in words if w.startswith(typed) and not w.isupper()]
        if not found and metavar in ("NAME", "FILE"):
            return [CompletionItem(typed, "file")]
        return found

    return complete


def parsed_by(parse: parsers.Parser) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback, for options that belong to one command."""
    return lambda context, parameter, value: parsers.parse_one(parameter.opts[0], parse, value)


class _Flag(click.Option):
    """An option with many spellings. Help shows only its own name and its first short form."""

    def get_help_record(self, context: click.Context) -> tuple[str, str]:
        name, *others = self.opts
        short = [each for each in others if not each.startswith("--")]
        return f"{', '.join([*short[:1], name])} {self.metavar}", self.help or ""


def flags_for(wanted: Sequence[str], repeated: Sequence[str] = ()) -> Iterator[click.Option]:
    """`wanted` names sections of the schema or single settings."""
    from mtplx.settings.schema import SECTIONS

    for entry in wanted:
        for name in SECTIONS[entry].model_fields if entry in SECTIONS else [entry]:
            yield _flag(name, name in repeated)
    if "load" in wanted:
        yield from _ignored_flags()


def _flag(name: str, is_repeated: bool) -> click.Option:
    from mtplx.settings.schema import LLAMA_CPP_FLAGS, SETTINGS
    from mtplx.settings.sources import flag

    setting = SETTINGS[name]
    words = setting.help
    if is_repeated:
        words += " May be repeated; the first is the default."
    if setting.variable:
        words += f" [${setting.variable}]"
    if not setting.metavar:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        return click.Option([f"{flag(name)}/{flag(opposite)}", name], default=None, help=words)
    return _Flag(
        [flag(name), *map(flag, setting.aliases), *LLAMA_CPP_FLAGS.get(name, ()), name],
        metavar=setting.metavar,
        multiple=setting.repeats or is_repeated,
        help=words,
        shell_complete=completer(setting.metavar),
    )


def _ignored_flags() -> list[click.Option]:
    """llama.cpp's flags for what mtplx always does.

    Their values are checked, so that one without a value cannot swallow the next argument.
    """

    def ignored(*names: str, **how: Any) -> click.Option:
        return click.Option(names, hidden=True, expose_value=False, **how)

    layers = parsed_by(parsers.also("auto", -1, parsers.also("all", -1, parsers.integer(-2))))
    state = parsed_by(parsers.also("auto", True, parsers.switch))
    draft_layers = "-ngld", "--spec-draft-ngl", "--gpu-layers-draft", "--n-gpu-layers-draft"
    return [
        ignored("-ngl", "--gpu-layers", "--n-gpu-layers", callback=layers),
        ignored(*draft_layers, callback=layers),
        ignored("-fa", "--flash-attn", is_flag=False, flag_value="on", callback=state),
        ignored("-cb", "--cont-batching", is_flag=True),
        ignored("--jinja", is_flag=True),
    ]


class WholeFlagsCommand(click.Command):
    """A command that refuses an unknown flag such as `-ctk`, which click would read as `-c tk`."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if not context.resilient_parsing:
            self._check_flags(context, args)
        return super().parse_args(context, args)

    def _check_flags(self, context: click.Context, words: list[str]) -> None:
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        known = {name: option for option in options for name in option.opts}
        remaining = iter(words)
        for word in remaining:
            if word == "--":
                return
            name = word.partition("=")[0]
            if name not in known and re.match("-[A-Za-z]{2}", name):
                raise click.NoSuchOption(name, ctx=context)
            if word in known and _needs_value(known[word]):
                next(remaining, None)


def _needs_value(option: click.Option) -> bool:
    return not (option.is_flag or option.count or isinstance(option.flag_value, str))
