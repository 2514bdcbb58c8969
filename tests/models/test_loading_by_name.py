"""Models come by name from a mirror of the hub that serves files and lists none."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from support.tiny_models import TEXTS, add_modules, edit_json, new_decoder, new_encoder, our_logits, saved

from octile.models import Decoder, Encoder

constants = pytest.importorskip("huggingface_hub.constants")
hub_utilities = pytest.importorskip("transformers.utils.hub")

NAME, COMMIT = "tiny/model", "c0" * 20


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.path.partition("/resolve/")[2].partition("/")[2]
        self.server.asked.append(file)
        path = self.server.folder / file
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(self.server.failures.get(file, 200 if content else 404))
        self.send_header("Content-Length", len(content))
        if content:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.asked, server.failures = tmp_path / "served", [], {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        # First: a client that was made under the other patches would keep this address, and later loads would retry it.
        monkeypatch.setattr(hub_utilities.hf_api(), "endpoint", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def pooled(mirror):
    add_modules(saved(new_encoder(), mirror.folder), ["Transformer", "Pooling", "Normalize"], pooling_mode="cls")
    edit_json(mirror.folder / "sentence_bert_config.json", max_seq_length=45)
    (mirror.folder / "LICENSE").write_text("terms")
    return mirror.folder


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_an_encoder_brings_its_modules_and_saves_them(monkeypatch, pooled, tmp_path):
    encoder, expected = Encoder.from_pretrained(NAME), Encoder.from_pretrained(pooled).encode(TEXTS)
    assert torch.equal(encoder.encode(TEXTS), expected)
    assert encoder.max_tokens == 45
    encoder.save_pretrained(tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(pooled)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(Encoder.from_pretrained(NAME).encode(TEXTS), expected)


def test_a_sharded_decoder(mirror):
    folder = saved(new_decoder(), mirror.folder, max_shard_size="500KB")
    assert torch.equal(our_logits(Decoder.from_pretrained(NAME)), our_logits(Decoder.from_pretrained(folder)))


@pytest.mark.usefixtures("pooled")
def test_a_failed_request_is_not_an_absent_file(mirror):
    mirror.failures["modules.json"] = 400
    with pytest.raises(ValueError, match=r"cannot fetch modules\.json"):
        Encoder.from_pretrained(NAME)


def test_a_refusal_comes_before_the_weights(mirror, pooled):
    edit_json(pooled / "config.json", hidden_act="mish")
    with pytest.raises(ValueError, match="hidden_act"):
        Encoder.from_pretrained(NAME)
    assert "model.safetensors" not in mirror.asked


@pytest.mark.parametrize(("shard", "message"), [("lost", "it has no lost"), ("../shard", "outside its folder")])
def test_a_bad_shard(pooled, shard, message):
    (pooled / "model.safetensors").unlink()
    edit_json(pooled / "model.safetensors.index.json", weight_map={"weight": shard})
    with pytest.raises(ValueError, match=message):
        Encoder.from_pretrained(NAME)
