"""Watch a model learn a fact, by sampling from it between training steps: python examples/train_and_sample.py"""

import torch
import torch.nn.functional as F

from nanobatch import generate, load

TEXT = "The lighthouse keeper is a small grey cat named Biscuit, who sleeps all day and polishes the lamp at night."

model, tokenizer = load("openai-community/gpt2")  # an ordinary nn.Module
optimizer = torch.optim.AdamW(model.blocks.parameters(), lr=1e-4)
ids = torch.tensor([tokenizer.encode(TEXT)], device=model.device)  # (1, T)

losses, samples = [], []
for step in range(5):
    logits = model(ids[:, :-1])  # (1, T - 1, V): with no cache it is causal and has gradients
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    if step % 2 == 0:
        # Each call uses the weights as they are now. There is no second model to keep in step.
        [sample] = generate(model, tokenizer, "The lighthouse keeper is", max_new_tokens=16, stop="\n", quiet=True)
        print(f"step {step}  loss {loss.item():.2f}  The lighthouse keeper is{sample.text}")
        losses.append(loss.item())
        samples.append(sample.text)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
