"""Finding the folder of a model, an adapter or a tokenizer: on this machine, in the Hub's cache, or by download."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path

from nanobatch.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    TEMPLATE_FILES,
    TEMPLATES,
    WEIGHT_FILES,
    check_not_gguf,
    gist,
    holds,
    read_index,
    read_json,
    weight_files,
)
from nanobatch.checkpoint.foreign import foreign_config
from nanobatch.checkpoint.replacing import kept_whole
from nanobatch.model import Unsupported
from nanobatch.models.families import read_config

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *TEMPLATE_FILES)
SMALL_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG, *TOKENIZER_FILES)  # any may be absent


def find_checkpoint(name: str | Path, revision: str | None = None, weights: bool = True) -> Path:
    """The folder of a model: `name` itself, or a Hub model's copy in the local cache, downloaded if need be.

    revision: a branch, a tag or a commit on the Hub.
    weights: False if only the tokenizer is wanted.
    """
    if not isinstance(name, str | PathLike):
        raise ValueError(f"a {type(name).__name__} is no folder or Hub name; save it with save_pretrained first")
    folder = Path(name).expanduser()
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ValueError(f"revision must be the name of a branch, a tag or a commit, not {revision!r}")
    if name and folder.is_dir():
        if revision is not None:
            raise ValueError(
                f"{name} is a folder, which has no revision {revision!r}; leave it out, or give a Hub name"
            )
        with kept_whole(folder):  # this completes a save that was cut short
            if weights and not holds(folder, WEIGHT_FILES + ADAPTER_FILES):
                check_not_gguf(name, (path.name for path in folder.iterdir()))
        return folder
    check_not_gguf(name, [folder.name])
    if folder.is_file():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json and the weights")
    if isinstance(name, Path) or not is_hub_name(name):
        raise FileNotFoundError(f"no folder {str(name)!r}; give a folder, or a Hub name such as openai-community/gpt2")

    cached, unknown = look_in_cache(name, revision, weights)
    if cached is not None and unknown:  # another program fetched only the files that it needed
        complete(name, cached, unknown)
    if cached is None or (weights and not has_weights(cached)):
        with explained(name, revision):
            return download(name, revision if cached is None else cached.name, weights)
    return cached


def is_hub_name(name: str) -> bool:
    # huggingface_hub is slow to import, and loading a folder does without it.
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def look_in_cache(name: str, revision: str | None, weights: bool) -> tuple[Path | None, list[str]]:
    """A cached copy that has its weights, and the small files which it lacks though the Hub may have them."""
    import huggingface_hub

    # Each is a path, or "known not to exist", or None for "never asked for".
    found = {file: huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in SMALL_FILES}
    folder = next((Path(path).parent for path in found.values() if isinstance(path, str)), None)
    if folder is None or (weights and not has_weights(folder)):
        return None, []
    unknown = [file for file, path in found.items() if path is None]
    if "vision_config" not in read_json(folder / "config.json"):
        unknown = [file for file in unknown if file != "chat_template.json"]  # no processor, so not worth a request
    with suppress(Exception):  # only newer versions of `hf download` keep the repository's list of files
        listed = {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)}
        unknown = [file for file in unknown if file in listed]
    return folder, unknown


def has_weights(folder: Path) -> bool:
    """False if a download was interrupted."""
    if (folder / ADAPTER_CONFIG).is_file() and not holds(folder, ADAPTER_FILES):
        return False
    with suppress(FileNotFoundError):
        return bool(weight_files(folder)) and (folder / "config.json").is_file()
    return (folder / ADAPTER_CONFIG).is_file() and not holds(folder, WEIGHT_FILES)


def complete(name: str, cached: Path, unknown: list[str]) -> None:
    """Fetch a cached copy's small files from its own commit. Without a network, say what may be lacking."""
    try:
        with explained(name, None):
            download(name, cached.name, weights=False)
    except OSError as error:
        has_template = holds(cached, TEMPLATE_FILES) or "chat_template" in read_json(cached / "tokenizer_config.json")
        rare = (ADAPTER_CONFIG, "special_tokens_map.json", *(TEMPLATE_FILES if has_template else ()))
        if files := ", ".join(file for file in unknown if file not in rare):
            warnings.warn(f"going on without {files}, which {name} may have on the Hub: {error}", stacklevel=2)


def download(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """Fetch the small files and then one format of the weights, so that a copy with weights is a complete one."""
    from huggingface_hub import hf_hub_download, model_info

    offered = {file.rfilename for file in model_info(name, revision=revision, timeout=30).siblings or []}
    large = [  # the model's weights, an adapter's, or both
        next(file for file in formats if file in offered)
        for config, formats in (("config.json", WEIGHT_FILES), (ADAPTER_CONFIG, ADAPTER_FILES))
        if weights and config in offered and offered.intersection(formats)
    ]
    first = next((file for file in SMALL_FILES if file in offered), None)
    if first is None or (weights and not large):
        check_not_gguf(name, offered)
        raise ValueError(f"{name} lacks config.json or PyTorch weights; choose a model in the transformers format")
    folder = Path(hf_hub_download(name, first, revision=revision)).parent
    if large and large[0] in WEIGHT_FILES:
        check_config(folder)  # refuse a model now, not after gigabytes
    fetch = partial(hf_hub_download, name, revision=folder.name)  # every file from one commit
    for file in set(SMALL_FILES) - offered:  # the cache's own mark for "no such file", so that no later load asks
        with suppress(OSError):
            mark = folder.parents[1] / ".no_exist" / folder.name / file
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    small = [file for file in sorted(offered) if file in SMALL_FILES or file.startswith(f"{TEMPLATES}/")]
    for file in small + large:
        fetch(file)
        if file.endswith(".index.json"):
            for shard in read_index(folder / file):
                fetch(shard.name)
    return folder


def check_config(folder: Path) -> None:
    try:
        read_config(folder)
    except Unsupported as reason:
        foreign_config(folder, reason)


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the Hub's errors into one line, with the cause and the cure."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        cure = f"https://huggingface.co/{name}/tree/main lists its branches and tags"
        raise FileNotFoundError(f"{name} has no revision {revision!r}; {cure}") from error
    except errors.RepositoryNotFoundError as error:
        cure = "check the name, or run `hf auth login` if it is private"
        raise FileNotFoundError(f"{name} is neither a folder nor a model on the Hub; {cure}") from error
    except Exception as error:  # the Hub's HTTP client has errors of its own
        if type(error) is ValueError:  # the model was refused, and the message says why
            raise
        what, check = (name, "name") if revision is None else (f"revision {revision!r} of {name}", "name, the revision")
        cure = f"check the {check}, the network and the disk, or give a local folder"
        raise OSError(f"cannot download {what} ({gist(error)}); {cure}") from error
