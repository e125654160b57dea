"""Tests the command and the package against a mock Hugging Face Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import FIXTURES_DIRECTORY, LOWBIT_COMMAND, TIMEOUT_SECONDS

COMMIT = "0123456789abcdef0123456789abcdef01234567"
REPOSITORY = "owner/model"
WEIGHT_SUFFIXES = (".safetensors", ".gguf")
TOKEN = "hf_mock"


class MockHub(ThreadingHTTPServer):
    """Serves one repository. Weight files advertise Xet storage, and redirect to an absolute URL, as on the Hub."""

    def __init__(self, cache_directory):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache_directory = cache_directory
        self.files = {}
        self.corrupt_files = {}
        self.is_gated = False
        self.downloaded_weights = []

    def run(self, *command, **variables):
        """Runs `command` with this server as the only Hub, and an empty environment for it otherwise."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "RUST_LOG"))}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(self.cache_directory), "HF_HUB_DISABLE_XET": "1"}
        environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        return subprocess.run(
            command, check=False, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )

    def run_cli(self, *arguments):
        return self.run(*LOWBIT_COMMAND, *map(str, arguments))

    def run_python(self, source, **variables):
        return self.run(sys.executable, "-c", source, **variables)

    def list_cached_weights(self):
        return [path.name for path in self.cache_directory.rglob("*") if path.name.endswith(WEIGHT_SUFFIXES)]


class MockHubHandler(BaseHTTPRequestHandler):
    def respond(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in hub.files]
            return self.respond(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        if self.path.startswith("/storage/"):
            return self.send_weights(self.path.removeprefix("/storage/"))
        if hub.is_gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.respond(401, headers={"X-Error-Code": "GatedRepo"})

        name = self.path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")[2]
        if name not in hub.files:
            return self.respond(404, headers={"X-Error-Code": "EntryNotFound"})
        contents = hub.files[name]
        if not name.endswith(WEIGHT_SUFFIXES):
            blob_hash = hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()
            return self.respond(200, contents, {"ETag": f'"{blob_hash}"'})
        headers = {
            "Location": f"{hub.url}/storage/{name}",
            "X-Linked-ETag": f'"{hashlib.sha256(contents).hexdigest()}"',
            "X-Linked-Size": len(contents),
            "X-Xet-Hash": "0" * 64,
        }
        return self.respond(302, headers=headers)

    do_HEAD = do_GET

    def send_weights(self, name):
        contents = (self.server.files | self.server.corrupt_files)[name]
        if "Range" not in self.headers:
            self.server.downloaded_weights.append(name)
            return self.respond(200, contents)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self.respond(206, contents[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(contents)}"})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "cache") as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_gguf_files(pattern):
    return {path.name: path.read_bytes() for path in (FIXTURES_DIRECTORY / "gguf-models").glob(pattern)}


def assert_rejected_before_download(hub, result, expected):
    assert result.returncode == 1 and expected in result.stderr, result.stderr
    assert hub.downloaded_weights == hub.list_cached_weights() == []


@pytest.mark.parametrize("tokenizer", [None, b"{}"])
def test_model_without_a_usable_tokenizer_is_downloaded_only_for_logits(hub, model_directory, tmp_path, tokenizer):
    files = read_files(model_directory) | {"tokenizer.json": tokenizer}
    hub.files = {name: contents for name, contents in files.items() if contents is not None}
    for result in [
        hub.run_cli("run", REPOSITORY, "-p", "a"),
        hub.run_cli("serve", REPOSITORY, "--port", 0),
        hub.run_cli("quantize", REPOSITORY, "-o", tmp_path / "quantized"),
        hub.run_python(f"import lowbit; lowbit.Model({REPOSITORY!r})"),
    ]:
        assert_rejected_before_download(hub, result, "no usable tokenizer")
    assert hub.run_cli("logits", REPOSITORY, "--ids", 1, "-o", tmp_path / "logits.npy").returncode == 0


def test_unsupported_config_is_rejected_before_the_download(hub, model_directory):
    hub.files = read_files(model_directory) | {"config.json": b'{"model_type": "unknown"}'}
    assert_rejected_before_download(hub, hub.run_cli("inspect", REPOSITORY), '"unknown" is not supported')


def test_unsupported_generation_setting_is_rejected_before_the_download(hub, model_directory):
    hub.files = read_files(model_directory) | {"generation_config.json": b'{"guidance_scale": 3}'}
    assert_rejected_before_download(hub, hub.run_cli("run", REPOSITORY, "-p", "a"), "guidance_scale")


def test_gguf_header_is_checked_before_the_download(hub):
    [contents] = read_gguf_files("qwen3-modelopt-nvfp4.gguf").values()
    # In a tensor's entry, the type ID follows the name, the rank (a U32) and the one dimension (a U64).
    type_offset = contents.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    for invalid_contents, expected in [
        (contents.replace(b"qwen3", b"other"), "other"),
        (contents[:type_offset] + bytes([200]) + contents[type_offset + 1 :], "type id 200"),
        (contents.replace(b"tokenizer.ggml.tokens", b"tokenizer.ggml.unused"), "no usable tokenizer"),
    ]:
        hub.files = {"model.gguf": invalid_contents}
        assert_rejected_before_download(hub, hub.run_cli("run", REPOSITORY, "-p", "a"), expected)

    hub.files = read_gguf_files("llama-ct-nvfp4-*.gguf")
    assert hub.run_cli("inspect", REPOSITORY).returncode == 0
    assert hub.downloaded_weights == sorted(hub.files) and len(hub.files) == 3


def test_encoder_that_cannot_run_is_rejected_before_the_download(hub):
    source = f"import lowbit; lowbit.Encoder({REPOSITORY!r})"
    hub.files = read_gguf_files("mixtral.gguf")
    assert_rejected_before_download(hub, hub.run_python(source), "needs safetensors weights")

    hub.files = read_files(FIXTURES_DIRECTORY / "fanout/bert")
    tokenizer = hub.files.pop("tokenizer.json")
    assert_rejected_before_download(hub, hub.run_python(source), "tokenizer.json")

    hub.files["tokenizer.json"] = tokenizer
    assert hub.run_python(source).returncode == 0


def test_corrupt_weights_of_the_right_length_are_never_cached(hub, model_directory):
    hub.files = read_files(model_directory)
    hub.corrupt_files = {"model.safetensors": hub.files["model.safetensors"][:-4096] + bytes(4096)}
    result = hub.run_cli("inspect", REPOSITORY)
    assert result.returncode == 1 and "does not match its checksum" in result.stderr
    assert hub.list_cached_weights() == []

    hub.corrupt_files = {}
    assert hub.run_cli("inspect", REPOSITORY).returncode == 0


def test_gated_model_that_huggingface_hub_cached_opens_without_a_token_and_says_so(hub, model_directory):
    hub.files = read_files(model_directory)
    hub.is_gated = True
    source = (
        f"import huggingface_hub\nfor name in {list(hub.files)}: huggingface_hub.hf_hub_download({REPOSITORY!r}, name)"
    )
    download = hub.run_python(source, HF_TOKEN=TOKEN)
    assert download.returncode == 0, download.stderr

    hub.files["LICENSE"] = b"terms"
    hub.downloaded_weights.clear()
    result = hub.run_cli("run", REPOSITORY, "-p", "a", "-n", 1)
    assert result.returncode == 0 and f"using cached revision {COMMIT}" in result.stderr, result.stderr
    assert hub.downloaded_weights == []
