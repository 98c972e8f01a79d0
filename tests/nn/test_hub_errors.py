"""Download errors, through timm and the real hub client, from a server on the loopback interface."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from timm.models import PretrainedCfg, _registry

from harness import HarnessError
from harness.nn import Backbone


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A hub that answers every request with `server.status` and `server.headers`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(self.server.status)
            for name, value in self.server.headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.headers = f"http://127.0.0.1:{server.server_port}", {}
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "error_code", "expected"),
    [
        (401, "GatedRepo", "gated.*accept the terms.*HF_TOKEN"),
        (401, None, "no valid token.*HF_TOKEN"),
        (403, "GatedRepo", "denied; request access"),
        (403, None, "denied.*token may read"),
        (404, "RepoNotFound", "does not exist.*HF_ENDPOINT"),
        (404, "EntryNotFound", "does not exist"),
        (404, None, "does not exist"),
        (429, None, "rate limit.*retry later"),
        (503, None, "did not serve.*retry later"),
    ],
)
def test_http_status_is_reported_with_its_cause_and_fix(server, status, error_code, expected):
    server.status, server.headers = status, {"X-Error-Code": error_code} if error_code else {}
    with pytest.raises(HarnessError, match=f"returned HTTP {status}: .*{expected}") as raised:
        Backbone("test_resnet.r160_in1k", pretrained=True)
    assert f"{server.url}/timm/test_resnet.r160_in1k/" in str(raised.value)
    assert "connection" not in str(raised.value)


def test_http_status_is_reported_for_weights_outside_the_hub(server, monkeypatch):
    server.status, name = 404, "test_resnet.r160_in1k"
    config = PretrainedCfg(url=f"{server.url}/weights.pth?signature=secret")
    monkeypatch.setitem(_registry._model_pretrained_cfgs, name, config)
    with pytest.raises(HarnessError, match=r"/weights\.pth returned HTTP 404: .*does not exist"):
        Backbone(name, pretrained=True)
