"""Weights in and out.

    model = load_model("openai-community/gpt2")

loading.py   from a checkpoint to a Transformer
hub.py       finding and downloading it
files.py     its config, and where its weights are
weights.py   its tensors, laid out as model.py has them
adapter.py   a LoRA, merged into them
devices.py   devices and dtypes
replacing.py a folder's files, all or none
identity.py  a name for it that changes when it does

Those need only model.py. These are behind `load` and `save`:

pair.py      a model with its tokenizer
saving.py    and back into a folder
bridge.py    a transformers model in the shape of a Transformer
probe.py     whether that is right for this one
foreign.py   reading a family that model.py lacks
"""

from checkpoint.devices import DTYPES, default_dtype, parse_devices, parse_dtype
from checkpoint.files import read_config, weight_files
from checkpoint.hub import download, find_checkpoint
from checkpoint.identity import checkpoint_identity
from checkpoint.loading import load_model
from checkpoint.weights import Weights

__all__ = [
    "DTYPES", "Weights", "checkpoint_identity", "default_dtype", "download", "find_checkpoint", "load_model",
    "parse_devices", "parse_dtype", "read_config", "weight_files",
]  # fmt: skip
