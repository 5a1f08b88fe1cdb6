"""Finding and downloading checkpoints, through the real Hub client and a local server that stands in for the Hub."""

import hashlib
import http.server
import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from tiny import CHAT_TEMPLATE, save_tiny, tiny_reference

from nanobatch import load
from nanobatch.checkpoint import find_checkpoint
from nanobatch.checkpoint.hub import SMALL_FILES
from nanobatch.checkpoint.identity import checkpoint_identity

IDS = torch.arange(3, 20)[None]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server.hub, self.path.partition("?")[0].strip("/").split("/")
        is_api = parts[0] == "api"  # api/models/ORG/NAME[/revision/REV], or ORG/NAME/resolve/REV/FILE
        parts = parts[2:] if is_api else parts
        name, revision, file = "/".join(parts[:2]), parts[3] if parts[3:] else "main", "/".join(parts[4:])
        hub.calls.append("info" if is_api else file)
        commits = {commit_of(folder): folder for folder in hub.repos.get(name, {}).values()}
        folder = (hub.repos.get(name, {}) | commits).get(revision)
        if hub.error or name not in hub.repos:
            return self.reply(*hub.error or (404, "RepoNotFound"))
        if folder is None:
            return self.reply(404, "RevisionNotFound")
        if is_api:
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")]
            info = {"id": name, "sha": commit_of(folder), "siblings": [{"rfilename": file} for file in files]}
            tree = [{"type": "file", "path": file, "oid": file, "size": 1} for file in files]
            return self.reply(200, body=json.dumps(tree if "tree" in parts else info).encode())
        if file == hub.fail_at:
            return self.reply(400)
        if not (folder / file).is_file():
            return self.reply(404, "EntryNotFound", commit_of(folder))
        self.reply(200, None, commit_of(folder), (folder / file).read_bytes())

    do_HEAD = do_GET

    def reply(self, status, code=None, commit=None, body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *args):
        pass


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "llama"))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as org/tiny into an empty cache, and records what is asked of it."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(repos={"org/tiny": {"main": folder}}, calls=[], error=None, fail_at=None)
    url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def logits(name, **options):
    return load(name, "cpu", **options)[0](IDS)


def refusal(name, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        load(name, "cpu", **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def cache_as_another_program_would(files):
    for file in files:
        huggingface_hub.hf_hub_download("org/tiny", file)


def test_only_the_needed_files_are_downloaded(hub, folder):
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (folder / "chat_template.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    needed = {path.name for path in folder.rglob("*")}
    for name in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (folder / name).touch()
    assert {path.name for path in find_checkpoint("org/tiny").rglob("*")} == needed


@pytest.mark.parametrize("absent", [[], ["tokenizer_config.json", "generation_config.json"]])
def test_a_downloaded_model_loads_without_the_network(hub, folder, absent):
    for name in absent:
        (folder / name).unlink()
    find_checkpoint("org/tiny")
    hub.calls.clear()
    assert torch.equal(logits("org/tiny"), logits(folder))
    assert hub.calls == []


def test_files_that_a_repository_lacks_are_not_asked_for(hub, folder):
    find_checkpoint("org/tiny")
    assert set(hub.calls) == {"info", *(path.name for path in folder.iterdir())}


def test_an_interrupted_download_is_finished(hub, folder):
    (folder / "model.safetensors").unlink()
    tiny_reference().save_pretrained(folder, max_shard_size="100KB")
    hub.fail_at = max(path.name for path in folder.glob("*.safetensors"))
    assert "cannot download" in refusal("org/tiny")
    hub.fail_at = None
    assert torch.equal(logits("org/tiny"), logits(folder))


def test_a_partial_copy_is_completed_from_its_own_commit(hub, folder, tmp_path):
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    cache_as_another_program_would(["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
    hub.repos["org/tiny"] = {"old": folder, "main": save_tiny(tmp_path / "newer", "gpt2")}
    model, tokenizer = load("org/tiny", "cpu")
    assert (tokenizer.chat_template, tokenizer.eos_ids) == (CHAT_TEMPLATE, {1, 2})
    assert torch.equal(model(IDS), logits(folder))
    hub.calls.clear()
    load("org/tiny", "cpu")
    assert hub.calls == []


@pytest.mark.parametrize("sees", [False, True])
def test_a_processors_template_is_asked_for_only_where_there_is_a_processor(hub, folder, sees):
    (folder / "config.json").write_text(json.dumps({"vision_config": {}} if sees else {}))
    (folder / "chat_template.json").write_text("{}")
    for file in set(SMALL_FILES) - {"chat_template.json"}:
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            cache_as_another_program_would([file])
    assert (find_checkpoint("org/tiny", weights=False) / "chat_template.json").exists() == sees


def test_a_partial_copy_without_a_network_names_what_it_may_lack(hub, folder, monkeypatch):
    cache_as_another_program_would(path.name for path in folder.iterdir())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="going on without chat_template.jinja, which org/tiny may have"):
        load("org/tiny", "cpu")


@pytest.mark.filterwarnings("error:going on")
@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="older versions keep no list of files")
def test_a_whole_snapshot_is_known_to_be_complete(hub):
    huggingface_hub.snapshot_download("org/tiny")
    hub.calls.clear()
    load("org/tiny", "cpu")
    assert hub.calls == []


def test_revisions(hub, folder, tmp_path):
    early = hub.repos["org/tiny"]["step1000"] = save_tiny(tmp_path / "early", "gpt_neox", "sentencepiece")
    assert torch.equal(logits("org/tiny"), logits(folder))
    for revision in "step1000", commit_of(early):
        model, tokenizer = load("org/tiny", "cpu", revision=revision)
        assert torch.equal(model(IDS), logits(early)) and not tokenizer.byte_level
    hub.calls.clear()
    assert torch.equal(logits("org/tiny", revision="step1000"), logits(early))
    assert torch.equal(logits("org/tiny"), logits(folder))
    assert hub.calls == []
    assert "has no revision 'step7'" in refusal("org/tiny", revision="step7")
    assert "is a folder" in refusal(folder, revision="step1000")
    assert "revision must be" in refusal("org/tiny", revision=1000)


def test_an_adapter_and_a_tokenizer_by_their_hub_names(hub, folder, tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_reference()
    base.name_or_path = "org/tiny"
    reference = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    reference.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    hub.repos |= {"org/lora": {"main": tmp_path / "lora"}}
    hub.repos |= {"org/other": {"main": save_tiny(tmp_path / "other", tokenizer="sentencepiece")}}
    for ours in logits("org/lora"), logits("org/tiny", adapter="org/lora"):
        torch.testing.assert_close(ours, reference(IDS).logits, atol=1e-4, rtol=1e-4)
    hub.calls.clear()
    assert not load("org/lora", "cpu", tokenizer="org/other")[1].byte_level
    assert not any("safetensors" in call for call in hub.calls)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "unheard_of"}, "nor by transformers"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "is quantised"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(hub, folder, config, named):
    (folder / "config.json").write_text(json.dumps(config))
    assert named in refusal("org/tiny")
    assert set(hub.calls) == {"info", "config.json"}


def test_a_repository_without_weights_is_refused(hub, folder):
    (folder / "model.safetensors").rename(folder / "model.onnx")
    assert "transformers format" in refusal("org/tiny")


def test_gguf_is_refused_with_the_ways_that_work(hub, folder):
    (folder / "model.safetensors").rename(folder / "model.Q4_0.GGUF")
    messages = [refusal(name) for name in ("org/tiny", folder, folder / "model.Q4_0.GGUF", "absent.gguf")]
    (folder / "config.json").unlink()
    for message in *messages, refusal(folder), refusal("org/tiny"):
        assert "quantize=" in message and "gguf_file=" in message


@pytest.mark.parametrize(
    ("error", "named"),
    [
        ((403, "GatedRepo"), "is gated"),
        ((404, "RepoNotFound"), "neither a folder"),
        ((400,), "the network"),
    ],
)
def test_hub_failures_are_one_line(hub, error, named):
    hub.error = error
    assert named in refusal("org/tiny")


def test_paths_are_never_sent_to_the_hub(hub, folder):
    for name in ("./absent", "/absent/model", "a/b/c", "a--b", "", Path("org/tiny")):
        assert "no folder" in refusal(name)
    assert "is a file" in refusal(str(folder / "config.json"))
    assert hub.calls == []


def test_an_identity_tells_adapters_and_weights_apart(folder, tmp_path):
    assert checkpoint_identity("org/tiny") == "org/tiny"
    lora, before = tmp_path / "lora", checkpoint_identity(str(folder))
    lora.mkdir()
    seen = [before, checkpoint_identity(str(lora))]
    for file, text in [("adapter_config.json", "1"), ("adapter_config.json", "2"), ("adapter_model.safetensors", "3")]:
        (lora / file).write_text(text)
        seen.append(checkpoint_identity(str(lora)))
    assert len(set(seen)) == len(seen)
    assert checkpoint_identity(str(folder.rename(tmp_path / "moved"))) == before
