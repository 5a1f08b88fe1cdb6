"""A Guide as the logits processor in transformers' loop: python examples/guide_in_transformers.py (needs transformers)

Any loop can use one: mask the logits before each token is chosen, and advance the state after.
"""

import torch
from transformers import AutoModelForCausalLM

from nanobatch.checkpoint.hub import find_checkpoint
from nanobatch.schema import Guide, from_regex
from nanobatch.tokenizer import load_tokenizer

folder = find_checkpoint("openai-community/gpt2")
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), load_tokenizer(folder)
guide = Guide(from_regex(r" (January|April|July|October) [12]?\d, 1\d{3}"), tokenizer.token_bytes, tokenizer.eos_ids)
prompt = torch.tensor([tokenizer.encode("The Declaration of Independence was signed on")])


def constrain(ids, scores):
    """ids (B, T) and scores (B, V). Each state is found anew from the ids, so nothing is kept between calls."""
    for row, new_ids in enumerate(ids[:, prompt.shape[1] :].tolist()):
        state = guide.start
        for token in new_ids:
            state = guide.advance(state, token)
        scores[row, torch.from_numpy(~guide.mask(state))] = -torch.inf
    return scores


# Only nanobatch's own loops close a text that runs out of tokens, so leave room for the longest match.
output = model.generate(
    prompt,
    attention_mask=torch.ones_like(prompt),
    logits_processor=[constrain],
    max_new_tokens=20,
    pad_token_id=min(tokenizer.eos_ids),
)
date = tokenizer.decode(output[0, prompt.shape[1] :].tolist())
print(f"The Declaration of Independence was signed on{date}")
