"""`mtplx chat`."""


def test_chat_keeps_and_clears_its_history(cli, checkpoint, monkeypatch):
    from mtplx.models.tokenizer import Tokenizer

    seen, render = [], Tokenizer.render
    monkeypatch.setattr(
        Tokenizer,
        "render",
        lambda self, m, *more: seen.append([t["role"] for t in m]) or render(self, m, *more),
    )
    cli(
        "chat",
        "--model",
        checkpoint(),
        "--max-tokens",
        3,
        "--system",
        "Be brief",
        input="a\nb\n/clear\nc\n/exit\nd\n",
    )
    # The first is a probe of the template.
    _, *conversations = [roles for roles in seen if roles[0] == "system"]
    assert conversations == [
        ["system", "user"],
        ["system", "user", "assistant", "user"],
        ["system", "user"],
    ]


def test_a_script_gets_the_text_as_written_and_the_full_statistics(cli, checkpoint):
    flags = checkpoint(), "--max-tokens", 4, "--seed", 1
    done = cli("chat", *flags, input="/help\n/no_think Hi\n/bye\nHi\n")
    assert done.stdout == cli("run", *flags, "/no_think Hi").stdout
    assert done.stderr.count("speculation:") == 1 and "Each line is a message" in done.stderr
