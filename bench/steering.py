"""The cost of steering: the chat workload's 64 rows, each with a hook of its own at one layer, against none.

python bench/steering.py [--rounds N] [--max-new-tokens N]      with a flag, it records nothing
"""

import torch
from measuring import common_flags, hardware, in_turns, publish, table
from workloads import WORKLOADS

from nanobatch import generate, load

parser = common_flags(__doc__)
parser.add_argument("--model", default=WORKLOADS["chat"][0])
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--max-new-tokens", type=int, default=128)
flags = parser.parse_args()
model, tokenizer = load(flags.model, flags.device, flags.dtype, trainable=False, quiet=True)


def adding(vector):
    return lambda row, positions, hidden: hidden + vector.to(hidden)


def run(rows):
    generate(model, tokenizer, rows, ignore_eos=True, quiet=True)  # steered or not, every row writes as many tokens


plain = [row | {"max_new_tokens": flags.max_new_tokens} for row in WORKLOADS["chat"][1]]
vectors = torch.randn(len(plain), model.config.width, generator=torch.Generator().manual_seed(0)).to(model.device)
layer = model.config.n_layers // 2
steered = [row | {"hooks": {layer: adding(vector)}} for row, vector in zip(plain, vectors, strict=True)]

run([plain[0] | {"max_new_tokens": 2}])  # to warm up
seconds = in_turns(flags.rounds, plain=lambda: run(plain), steered=lambda: run(steered))
rows = [(name, f"{own:.1f}", f"{own / seconds['plain']:.2f}") for name, own in seconds.items()]
text = f"{len(plain)} rows of {flags.max_new_tokens} new tokens ({hardware(flags.device)}).\n\n"
publish("steering", text + table(["rows", "seconds", "against plain"], rows))
