"""A name for a checkpoint that changes when its weights do, by which a job knows whether it may resume."""

import hashlib
from pathlib import Path

WEIGHTS = ("config.json", "*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.bin")


def checkpoint_identity(name: str, revision: str | None = None, adapter: str | None = None) -> str:
    """Journals hold this text, so it must stay the same from one release to the next. It needs no network."""
    identity = fingerprint(name) + ("" if revision is None else f"@{revision}")
    return identity if adapter is None else f"{identity}+{fingerprint(adapter)}"


def fingerprint(name: str) -> str:
    """A Hub model is its name. A folder may be moved, or trained into, so it is known by samples of its files."""
    folder = Path(name).expanduser()
    if not name or not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for pattern in WEIGHTS for path in folder.glob(pattern)):
        with path.open("rb") as file:
            size = path.stat().st_size
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(4096))
    return f"folder:{digest.hexdigest()[:16]}"
