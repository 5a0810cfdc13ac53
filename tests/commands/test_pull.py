"""`mtplx pull`. Downloads themselves are tested in tests/models/test_hub.py."""


def test_no_network(cli, monkeypatch):
    import httpx2
    import huggingface_hub

    def unreachable(*arguments, **named):
        raise httpx2.ConnectError("Network is unreachable")

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", unreachable)
    assert "cannot be reached" in cli("pull", "nobody/nothing", code=1).stderr
