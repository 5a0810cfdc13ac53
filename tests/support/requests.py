"""Request bodies and scripted replies that the server's tests share."""

KEY = "s3cret"
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}
CALL = (
    "<think>\nLook it up.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n"
    "Zürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = {"city": "Zürich", "days": 2}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30, "ignore_eos": True}
ENDLESS = {**HELLO, "max_tokens": None, "stream": True, "speculative": {"mode": "ar"}}


def user(content):
    return {"role": "user", "content": content}
