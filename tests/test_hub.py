"""Hub downloads, through the real client and a loopback server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from test_formats import CONFIGS, TEMPLATE, save_hf_model, update_json

from nanogqa.commands import export
from nanogqa.utils import hub

REPO_ID = "owner/model"
COMMIT = "a" * 40
DROP_CONNECTION = 0


class HubHandler(BaseHTTPRequestHandler):
    """Serves the directory `source`. `server.failures` maps a file name to a status code."""

    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        status_code = self.server.failures.get(name, 200)
        if status_code == DROP_CONNECTION:
            return
        body = self.read_body(name) if status_code == 200 else b""
        self.send_response(404 if body is None else status_code)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        if body:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if status_code == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def read_body(self, name):
        if "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": COMMIT}
                for path in Path("source").iterdir()
            ]
            return json.dumps(entries).encode()
        if self.path.startswith("/api/"):
            return json.dumps({"id": REPO_ID, "sha": COMMIT}).encode()
        path = Path("source", name)
        return path.read_bytes() if path.is_file() else None

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    save_hf_model(CONFIGS[0]).save_pretrained("source")
    Path("source/chat_template.jinja").write_text(TEMPLATE)
    update_json("source/generation_config.json", eos_token_id=[2, 7])
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.failures = {}
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_export_is_complete():
    export.main({"init_from": REPO_ID, "out_dir": "hf"})
    assert Path("hf/chat_template.jinja").read_text() == TEMPLATE
    assert json.loads(Path("hf/generation_config.json").read_text())["eos_token_id"] == [2, 7]


@pytest.mark.parametrize(
    ("name", "status_code"),
    [
        ("chat_template.jinja", 503),
        ("generation_config.json", 429),
        ("tokenizer_config.json", 403),
        ("tokenizer.json", 500),
        ("model.safetensors", 503),
        ("chat_template.jinja", 404),  # for the repository, not for the file
        ("chat_template.jinja", DROP_CONNECTION),
    ],
)
def test_a_failed_request_is_not_a_missing_file(server, name, status_code):
    server.failures[name] = status_code
    with pytest.raises(ValueError, match=f"request for its {name} failed"):
        export.main({"init_from": REPO_ID, "out_dir": "hf"})
    assert not Path("hf").exists()
    server.failures.clear()
    assert_export_is_complete()


def test_a_complete_download_exports_offline_and_a_partial_one_is_refused(server, monkeypatch):
    snapshot = huggingface_hub.snapshot_download(REPO_ID, endpoint=server.endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_export_is_complete()
    Path(snapshot, "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match=r"chat_template\.jinja failed"):
        hub.find_file(REPO_ID, "chat_template.jinja")
