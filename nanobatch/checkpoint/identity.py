"""Names for a checkpoint that change when its files do, by which a job knows whether it may resume.

Journals hold them, so they must stay the same from one release to the next. They need no network.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from nanobatch.checkpoint.files import TEMPLATES, weight_files
from nanobatch.checkpoint.hub import is_hub_name, look_in_cache

SAMPLED = ("config.json", "*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.bin")
HASHED = (  # beside the weights
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja",
    "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip


def checkpoint_identity(name: str) -> str:
    """A Hub model is its name. A folder may be moved, or trained into, so it is known by samples of its files."""
    folder = Path(name).expanduser()
    if not name or not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SAMPLED for path in folder.glob(pattern)):
        with path.open("rb") as file:
            size = path.stat().st_size
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(4096))
    return f"folder:{digest.hexdigest()[:16]}"


def file_digests(name: str, revision: str | None = None) -> dict[str, str] | None:
    """A hash of the whole of each file that decides the answers. None for a Hub model that is still to download."""
    folder = Path(name).expanduser()
    if not name or not folder.is_dir():
        cached, lacking = look_in_cache(name, revision, True) if is_hub_name(name) else (None, [])
        if cached is None or lacking:
            return None
        folder = cached
    paths = sorted(path for pattern in HASHED for path in folder.glob(pattern))
    with suppress(FileNotFoundError):  # an adapter has no others, and `load` says what a model lacks
        paths += weight_files(folder)
    return {path.relative_to(folder).as_posix(): sha256_of(path)[:16] for path in paths}


def sha256_of(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and len(target.name) == 64:  # the Hub's cache keeps a large file under this hash
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
