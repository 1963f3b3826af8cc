"""Downloading models, from a local fake of the hub."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from minigpt.storage import model_files

from support.gpt2_files import WEIGHTS
from support.timeouts import SUBPROCESS_TIMEOUT_S


class Hub(BaseHTTPRequestHandler):
    """Serves one directory under every name. The name says what goes wrong."""

    def do_GET(self):
        name = self.path.partition("/us/")[2].partition("/")[0]
        files = {file: (self.server.model_directory / file).read_bytes() for file in model_files.FILES}
        if name == "bert":
            files["config.json"] = b'{"model_type": "bert"}'
        self.server.requested_paths.append(self.path)
        first_try = self.server.requested_paths.count(self.path) == 1
        if name == "unknown":
            self.send_reply(b"", 401, "RepoNotFound")
        elif name == "down":
            self.send_reply(b"", 503)
        elif "/tree/" in self.path:
            self.send_reply(
                json.dumps([{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files])
            )
        elif "/api/" in self.path:
            siblings = [{"rfilename": file} for file in files]
            self.send_reply(json.dumps({"id": f"us/{name}", "sha": "a" * 40, "siblings": siblings}))
        elif name == "gated":
            self.send_reply(b"", 401, "GatedRepo")
        elif name == "flaky" and self.path.endswith("safetensors") and first_try:
            self.send_reply(b"", 403)
        else:
            self.send_reply(files[self.path.rpartition("/")[2]])

    do_HEAD = do_GET

    def send_reply(self, body, status=200, error=""):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


LOCATE_EACH = """
import sys
from minigpt.storage import pretrained
for model in sys.argv[1:]:
    try:
        print(len(pretrained.read_weights(pretrained.locate_model(model))), "weights")
    except pretrained.UsageError as error:
        print(error)
"""


@pytest.fixture
def hub(model_directory, user_env):
    """`locate_models` returns a line per model, from a new process: the library reads its settings once."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        env = {name: value for name, value in user_env.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(model_directory / "home"),
        }

        def locate_models(*models, **variables):
            command = [sys.executable, "-c", LOCATE_EACH, *models]
            settings = env | {"no_proxy": "127.0.0.1"} | variables
            return subprocess.check_output(
                command, env=settings, text=True, timeout=SUBPROCESS_TIMEOUT_S
            ).splitlines()

        server.model_directory, server.requested_paths, server.locate_models = (
            model_directory,
            [],
            locate_models,
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_download_requests_only_required_files_and_explains_errors(hub):
    loaded = f"{len(WEIGHTS)} weights"
    expected = [
        ("us/unknown", "no such model"),
        ("us/gated", "it is gated"),
        ("us/down", "503"),
        ("us/bert", "only 'gpt2'"),
        ("./nano", "no such directory"),
        ("na--no", "neither a directory nor a hub id"),
        ("us/flaky", "its download failed"),
        ("us/flaky", loaded),
    ]
    lines = hub.locate_models(*(model for model, _ in expected))
    assert [line for line, (_, message) in zip(lines, expected, strict=True) if message not in line] == []
    assert not [
        path for path in hub.requested_paths if "nano" in path or ("bert" in path and "safetensors" in path)
    ]
    hub.requested_paths.clear()
    assert hub.locate_models("us/flaky") == [loaded]
    assert "HF_HUB_OFFLINE is set" in hub.locate_models("us/other", HF_HUB_OFFLINE="1")[0]
    assert hub.requested_paths == []


def test_download_is_announced_only_when_not_cached(hub, capfd):
    hub.locate_models("us/model")
    assert "downloading us/model (config.json, model.safetensors" in capfd.readouterr().err
    hub.locate_models("us/model")
    assert "downloading" not in capfd.readouterr().err
