"""A small server on loopback that answers as the hub does."""

import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_hub_url, utils

from support.hub_server import HubServer


@pytest.fixture
def pauses(monkeypatch):
    """How long the library meant to wait before each retry."""
    seconds, module = [], sys.modules[utils.http_backoff.__module__]
    monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": seconds.append}))
    return seconds


@pytest.fixture
def server(folder, tmp_path, pauses, monkeypatch):
    (main := tmp_path / "main").mkdir()
    (main / "README.md").write_text("Bitrates are on branches.")
    server = HubServer({"main": main, "4.0bpw": folder("tiny exl2 --stale-index --shard-gb 0.0005")})
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
    settings = {"ENDPOINT": server.endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # a copy, before 1.0
    assert HfApi().endpoint == server.endpoint and hf_hub_url("a/b", "c").startswith(server.endpoint)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.stop()


@pytest.fixture
def main(server):
    return server.branches["main"]
