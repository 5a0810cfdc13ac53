"""`run` and `chat` in a pseudo-terminal. A scripted server replies, so each starts quickly."""

import json
import re
import shutil
import stat
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.processes import cpu_environment
from tests.support.scripted import say, server_process
from tests.support.terminal import CTRL_C, CTRL_D, DIM, ENTER, UP, Terminal, pasted

SHORT_LINE = r"\d+ tokens \| [\d.]+ tok/s( \| [\d.]+ tokens/forward)?"
FULL_LINE = r"speculation: .* \| MTP acceptance .* sampling=coupled;"
FROZEN_HISTORY = tiny.FIXTURES.parent / "frozen/state/chat-history"
COLOUR = re.compile(r"\x1b\[(\d+;)*(3[0-8]|9[0-7])(;\d+)*m")


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    """Its `thinker` opens a reasoning block unless that is switched off."""
    scratch = tmp_path_factory.mktemp("terminal")
    plain, thinker = (shutil.copytree(checkpoint(), scratch / name) for name in ("a", "b"))
    tiny.save_tokenizer(thinker, tiny.QWEN_STYLE_TEMPLATE.read_text())
    for path in (plain / "config.json", thinker / "config.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 2**15})
        )
    options = "--model", plain, "--model", thinker, "--disk-cache", "off"
    with server_process(*options, MTPLX_STATE=str(scratch / "state")) as process:
        process.plain, process.thinker, process.state = plain, thinker, scratch / "state"
        yield process


@pytest.fixture(autouse=True)
def _use_the_server(server, config, monkeypatch):
    monkeypatch.setenv("MTPLX_STATE", str(server.state))
    monkeypatch.setenv("MTPLX_MODEL", str(server.plain))
    shutil.rmtree(server.state / "chat", ignore_errors=True)


@pytest.fixture
def terminal():
    opened = []

    def open_one(*arguments, **how):
        opened.append(Terminal(*arguments, **how))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close()


@pytest.fixture
def saved(tmp_path):
    """The messages of a chat, as /save writes them."""

    def save(chat):
        assert "Saved the conversation" in chat.send(f"/save {tmp_path}/chat.json")
        return json.loads((tmp_path / "chat.json").read_text())["messages"]

    return save


def contents(messages, role):
    return [message["content"] for message in messages if message["role"] == role]


def test_several_lines_are_one_message(terminal, saved):
    chat, ok = terminal("chat"), say("ok")
    chat.send(pasted(f"  one\n/bye\n\nthree {ok}"))
    chat.send(f"unmarked{ENTER}\tpaste{ENTER}{ok}")
    chat.send(f"alt\x1b{ENTER}{ok}")
    for line in ("slash\\", '"""quoted'):
        chat.press(line + ENTER)
        chat.wait_until(lambda: chat.screen.cursor.x == 2 and not chat.screen.text.endswith(">"))
        before = chat.screen.text
        chat.press(ok + '"""' * line.startswith('"') + ENTER)
        chat.wait_for_prompt(before)
    chat.send(f"dit {ok}\x01e")  # Ctrl-A goes to the start of the line
    assert contents(saved(chat), "user") == [
        f"  one\n/bye\n\nthree {ok}",
        *(f"{start}\n{ok}" for start in ("unmarked\n\tpaste", "alt", "slash", "quoted")),
        f"edit {ok}",
    ]


def test_commands_never_reach_the_model_and_paths_do(terminal, server, saved):
    chat, ok = terminal("run", server.plain), say("ok")  # with only a model, this is a chat
    assert "/retry" in chat.send("/help") and "Ctrl-C stops a reply" in chat.send("/?")
    assert "Did you mean /help?" in chat.send("/hlep")
    assert "/zzz is not a command" in chat.send("/zzz now")
    assert "takes nothing after it" in chat.send("/clear the table")
    messages = [
        f"{start} {ok}" for start in ("/etc/hosts", "/tmp is full", "/a.txt", "// c", " /bye")
    ]
    for message in messages:
        chat.send(message)
    assert contents(saved(chat), "user") == [message.strip() for message in messages]
    chat.press("/BYE" + ENTER)
    chat.finish()


def test_the_commands_change_the_conversation(terminal, saved, tmp_path):
    chat, first, second = terminal("chat", "--system", "Be brief."), say("one"), say("two")
    assert "nothing to undo" in chat.send("/undo") and "no reply to retry" in chat.send("/retry")
    assert "Be brief." in chat.send("/system")
    chat.send("/system Be kind.")
    chat.send(first)
    chat.send(second)
    assert re.search(FULL_LINE, chat.send("/stats").replace("\n", ""))
    assert "same reply" in chat.send("/retry")
    assert [each["content"] for each in saved(chat)] == ["Be kind.", first, "one", second, "two"]
    chat.send("/undo")
    chat.send("/system off")
    chat.send(f"/save {tmp_path}/chat.md")
    assert (
        (tmp_path / "chat.md").read_text().endswith(f"## User\n\n{first}\n\n## Assistant\n\none\n")
    )
    (tmp_path / "mine.md").write_text("mine")
    assert "exists already" in chat.send(f"/save {tmp_path}/mine.md")
    assert "Cannot write" in chat.send(f"/save {tmp_path}/absent/chat.md")
    chat.send("/clear")
    assert "nothing to save" in chat.send("/save")
    assert "/retry asks again" in chat.send(say("a\0"))  # the server fails, and the chat goes on
    assert "The server failed" in chat.send("/retry")


def test_set_changes_sampling_and_speculation(terminal):
    chat = terminal("chat", "--temperature", 0.25, "--seed", 5, columns=400)
    chat.send("/set seed -1")
    chat.send("/set max-tokens 4")
    chat.send("/set parameter generation_mode=ar")
    assert re.search(r"\nabcd\n4 tokens .* cut off at the token limit$", chat.send(say("abcdef")))
    assert "mode=ar;" in chat.send("/stats")
    assert "from 0 to 1" in chat.send("/set top_p 2")
    assert "--experimental" in chat.send("/set depth 7")
    assert "Did you mean temperature?" in chat.send("/set temprature 1")
    assert "not a setting here" in chat.send("/set head a/b")
    assert re.search(
        r"temperature +0.25\n.*random\n +max_tokens +4\n", chat.send("/set"), re.DOTALL
    )
    chat.send("/set max_tokens default")
    chat.send("/set depth 2")
    assert "\nabcdef\n" in chat.send("/retry") and "depth=2" in chat.send("/stats")
    for typed, completed in (
        ("/und", "/undo"),
        ("/set top_", "/set top_p"),
        ("/think of", "/think off"),
    ):
        chat.press(typed + "\t")
        chat.wait_until(lambda text=completed: f"> {text}" in chat.screen.text.split("\n"))
        chat.press(CTRL_C)  # clears the line
        chat.wait_for_prompt()


def test_reasoning_is_dimmed_and_can_be_switched_off(terminal, server, saved):
    chat = terminal("chat", server.thinker)
    shown = chat.send(say("Let me *see*.\n</think>\n\nIt is **four**."))
    assert re.search(rf"\nThinking…\nLet me \*see\*.\n\nIt is four.\n{SHORT_LINE}$", shown)
    assert f"{DIM}Let me *see*." in chat.screen.output and "\x1b[1mfour" in chat.screen.output
    assert saved(chat)[-1]["reasoning_content"] == "Let me *see*."
    assert "Thinking is off" in chat.send("/think off")
    assert "Thinking" not in chat.send(say("Five."))
    assert saved(chat)[-1] == {"role": "assistant", "content": "Five.", "reasoning_content": ""}
    assert "takes one of" in chat.send("/think hard")
    chat.send("/think on")
    assert "Thinking…\nFive." in chat.send("/retry")


def test_ctrl_c_stops_a_reply_and_keeps_it(terminal, saved):
    chat = terminal("chat")
    chat.send(say("First."))
    chat.send("/set ignore_eos on")
    chat.press(say("A partial reply\n\n") + ENTER)
    chat.wait_for("A partial reply")
    chat.press(CTRL_C)
    chat.wait_for("The reply so far is kept")
    first, partial = contents(saved(chat), "assistant")
    assert first == "First." and partial.startswith("A partial reply")
    assert chat.screen.text.count("A partial reply") == 1 and "^C" not in chat.screen.text
    chat.press(CTRL_C)
    chat.wait_for("Ctrl-D or /bye leaves")
    chat.wait_for_prompt()
    chat.press(CTRL_D)
    chat.finish()


def test_history_is_private_and_can_be_turned_off(terminal, server):
    path = server.state / "chat/history"
    chat = terminal("chat", "--no-history")
    chat.send("/system A secret")
    assert not path.exists()
    path.parent.mkdir(mode=0o700)
    shutil.copy(FROZEN_HISTORY, path)
    chat = terminal("chat")
    assert chat.send(UP).startswith("Two\n  lines [say 6f6b]\nok\n")
    chat.send("/system Remember me")
    assert path.read_text().endswith("+/system Remember me\n")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_run_renders_a_reply_that_is_taller_than_the_screen(terminal):
    code = "\n".join(f"x{n} = {n}" for n in range(12))
    reply = f"# Title\n\n```python\n{code}\n```\n\n- [red]a[/red] \x1b[2J\x1b]0;b\x07"
    run = terminal("run", "--quiet", say(reply), rows=8)
    assert run.finish() == f"Title\n\n```python\n{code}\n```\n\n• [red]a[/red] �[2J�]0;b�"
    assert COLOUR.search(run.screen.output) and not run.screen.title


def test_no_color_and_a_dumb_terminal(terminal):
    reply = say("<think>Hm.</think># A `b`\n\n```python\nimport c\n```\x1b[31m")
    colourless = terminal("chat", NO_COLOR="1")
    assert "\nA b\n" in colourless.send(reply) and not COLOUR.search(colourless.screen.output)
    dumb = terminal("chat", TERM="dumb")
    shown = dumb.send(f"two lines{ENTER}{reply}")
    assert "<think>Hm.</think># A `b`" in shown and shown.count(" tokens | ") == 1
    assert "\x1b" not in dumb.screen.output


@pytest.mark.parametrize(
    ("flags", "shell", "ending"),
    [
        (["--verbose", "--plain"], None, rf"\n\*a\* b\n{FULL_LINE}"),
        ([], '"$@" | cat', rf"\n(?=.*\*a\* b)(?=.*{FULL_LINE}).*"),
    ],
)
def test_the_full_statistics_line_is_for_verbose_and_pipes(terminal, flags, shell, ending):
    shown = terminal("run", say("*a* b"), *flags, shell=shell, columns=300).finish()
    assert re.search(ending + "$", shown, re.DOTALL)


def test_piped_text_joins_the_question_even_from_a_slow_producer(terminal, tmp_path):
    note, go = tmp_path / "note.txt", tmp_path / "go"
    note.write_text(f"The word is\n{say('swordfish')}\n", encoding="utf-16")
    producer = f"until [ -e {go} ]; do sleep 0.05; done; cat {note}"
    run = terminal("run", "What is the word?", shell=f'({producer}) | "$@"')
    run.wait_for("Waiting up to 5 s for standard input")
    go.touch()
    assert "Added 2 lines of standard input to the prompt" in run.finish()
    assert "\nswordfish\n" in run.screen.text


def test_a_loop_over_a_file_keeps_its_lines(tmp_path):
    (tmp_path / "lines").write_text(f"{say('one')}\n{say('two')}\n")
    loop = f'while read -r line; do "$@" "$line"; done < {tmp_path}/lines'
    command = ["sh", "-c", loop, "sh", sys.executable, "-m", "mtplx", "run"]
    done = subprocess.run(command, env=cpu_environment(), capture_output=True, text=True)
    assert done.stdout == "one\ntwo\n" and done.stderr.count("partly read") == 1


def test_a_model_and_a_prompt_by_position_and_a_system_prompt(terminal, server, cli):
    arguments = server.thinker, "two", say("Hm.</think>words"), "--system", "Be brief."
    assert re.search(
        rf"Thinking…\nHm.\n\nwords\n{SHORT_LINE}$", terminal("run", *arguments).finish()
    )
    served, local, without = (
        json.loads(cli("run", "Hi", "--json", "--max-tokens", 1, *flags).stdout)["stats"]
        for flags in (["--system", "abc"], ["--system", "abc", "--local"], [])
    )
    extra = len("system\nabc\n") + 2  # and the two special tokens
    assert served["prompt_tokens"] == local["prompt_tokens"] == without["prompt_tokens"] + extra
