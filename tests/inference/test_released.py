"""Released weights are parsed from a detector's source, and downloaded from a loopback server."""

import hashlib
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zipfile import ZipFile

import pytest

from harness.errors import HarnessError
from harness.inference.registry import DetectorFile
from harness.inference.released import fetch_released_weights

CONTENT = bytes(range(256)) * 5000
DIGEST = hashlib.sha256(CONTENT).hexdigest()
PAGE = "the authors' page"


def create_archive():
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr("weights/net.pth", CONTENT)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        bodies = {
            "/intact": CONTENT,
            "/truncated": CONTENT,
            "/altered": CONTENT[::-1],
            "/html": b"\n<!DOCTYPE html><p>Sign in",
            "/archive": create_archive(),
        }
        if self.path not in bodies:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(bodies[self.path])))
        self.end_headers()
        self.wfile.write(bodies[self.path][: 1000 if self.path == "/truncated" else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_WEIGHTS", str(tmp_path / "cache"))
    return tmp_path / "cache" / "my-net"


def write_detector(directory, files=None, literal=None):
    literal = literal or repr({"files": files, "page": PAGE, "licence": "MIT", "mode": "native"})
    path = directory / "my_net.py"
    path.write_text(f"raise SystemExit\nclass Net(Detector):\n    released = {literal}\n")
    return DetectorFile(path)


def test_concurrent_calls_download_once(tmp_path, server, cache_directory):
    file = write_detector(tmp_path, {"net.pth": {"url": f"{server.url}/intact", "sha256": DIGEST}})
    with ThreadPoolExecutor(3) as executor:
        paths = set(executor.map(fetch_released_weights, [file] * 3))
    assert paths == {fetch_released_weights(file)} == {cache_directory / "net.pth"}
    assert paths.pop().read_bytes() == CONTENT
    assert server.requested_paths == ["/intact"]


def test_several_files_give_their_directory(tmp_path, server, cache_directory):
    files = {
        "head.pth": {"url": f"{server.url}/intact"},
        "net.pth": {"url": f"{server.url}/archive", "member": "net.pth", "sha256": DIGEST},
    }
    assert fetch_released_weights(write_detector(tmp_path, files)) == cache_directory
    assert [(cache_directory / name).read_bytes() for name in files] == [CONTENT] * 2


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("truncated", {}, "truncated at 1,000 of 1,280,000 bytes"),
        ("altered", {"sha256": DIGEST}, f"but {DIGEST} is expected"),
        ("html", {}, "is an HTML page"),
        ("html", {"member": "net.pth"}, "not an intact ZIP archive"),
        ("archive", {"member": "other.pth"}, "0 files named other.pth"),
        ("absent", {}, "404"),
    ],
)
def test_failed_download_caches_nothing(tmp_path, server, cache_directory, route, fields, expected):
    file = write_detector(tmp_path, {"net.pth": {"url": f"{server.url}/{route}", **fields}})
    with pytest.raises(HarnessError, match=expected) as raised:
        fetch_released_weights(file)
    assert PAGE in str(raised.value) and f"as {cache_directory / 'net.pth'}" in str(raised.value)
    assert not list(cache_directory.glob("*net.pth"))


def test_manually_saved_file_is_verified(tmp_path, cache_directory):
    file, path = write_detector(tmp_path, {"net.pth": {"sha256": DIGEST}}), cache_directory / "net.pth"
    with pytest.raises(HarnessError, match=re.escape(f"{PAGE}:\n  save net.pth as {path}")):
        fetch_released_weights(file)
    cache_directory.mkdir(parents=True)
    path.write_bytes(CONTENT)
    assert fetch_released_weights(file) == path
    path.write_bytes(CONTENT[:-1])
    with pytest.raises(HarnessError, match="has the SHA-256 digest"):
        fetch_released_weights(file)


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("None", "my-net has no released weights"),
        ("dict(page=PAGE)", "my_net.py:3: 'released' must be a literal"),
        ("{'files': {'net.pth': {'sha256': 'abc'}}}", "my_net.py:3: released.files.net.pth.sha256"),
        ("{'files': {'weights/net.pth': {}}}", "my_net.py:3: released.files.weights/net.pth"),
    ],
)
def test_invalid_declaration_is_refused(tmp_path, literal, expected):
    with pytest.raises(HarnessError, match=expected):
        fetch_released_weights(write_detector(tmp_path, literal=literal))
