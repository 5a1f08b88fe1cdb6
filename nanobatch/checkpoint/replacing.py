"""Replacing the checkpoint in a folder, so that whenever the process dies, the old one or the new one is whole.

The new files are written into a hidden folder. One rename, to FINISHED, is the moment from which they count. Then they
move into place; and if that is cut short, whoever opens the folder next completes it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from nanobatch.checkpoint.files import ADAPTER_CONFIG, PACKED_FILE, TEMPLATES, uninterrupted

FINISHED = ".nanobatch-saved"
FIRST = "tokenizer.json"  # every save has one, and moves it first
# What an earlier checkpoint in the folder may have left, and which would be read along with the new one.
STALE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors", PACKED_FILE)
STALE_TOKENIZER = ("special_tokens_map.json", "chat_template.jinja", f"{TEMPLATES}/*.jinja")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write into. Files of `folder` that are no part of a checkpoint stay."""
    folder.mkdir(parents=True, exist_ok=True)
    finish_saving(folder)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        for name in files_in(new):
            with (new / name).open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new names without their data
        with uninterrupted():
            os.replace(new, folder / FINISHED)
            finish_saving(folder)


def finish_saving(folder: Path) -> None:
    """Several ranks may be at this, so a file that has gone is no error."""
    finished = folder / FINISHED
    names = sorted(files_in(finished), key=lambda name: name != FIRST)
    if FIRST in names:  # nothing has moved yet, so all that is in the folder is old
        for pattern in STALE_TOKENIZER + (() if ADAPTER_CONFIG in names else STALE_WEIGHTS):
            for path in folder.glob(pattern):
                if path.name not in names:
                    path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)  # PEFT saves further adapters in folders of their own
        with suppress(FileNotFoundError):
            os.replace(finished / name, folder / name)
    shutil.rmtree(finished, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    return [os.path.relpath(Path(parent, name), folder) for parent, _, names in os.walk(folder) for name in names]
