"""The tokens that programs of several steps make the model compute, against those that are new.

python bench/programs.py [programs]      with a number, it tries that many and records nothing
"""

import asyncio
import runpy
import sys

from measuring import ROOT, hardware, publish, table, timed
from workloads import SMOLLM

from nanobatch import Engine, load


class Recording(Engine):
    async def agenerate(self, prompt, **options):
        results = await super().agenerate(prompt, **options)
        steps.extend(result.prompt_ids + result.token_ids[:-1] for result in results)  # the last token is never fed
        return results


def distinct_prefixes(texts):
    """A token is new if no other step has it behind the same tokens: these are the nodes of a trie."""
    nodes = {}
    for tokens in texts:
        node = -1
        for token in tokens:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


example, steps = runpy.run_path(str(ROOT / "examples/programs.py")), []
reviews = example["REVIEWS"][: int(sys.argv[1])] if sys.argv[1:] else example["REVIEWS"]
with Recording(*load(SMOLLM, device="cpu")) as engine:
    seconds, _ = timed(lambda: asyncio.run(example["triage_all"](engine, reviews)))
    computed = engine._scheduler.tokens_computed

new = distinct_prefixes(steps)
counts = {"in all steps' prompts and answers": sum(map(len, steps)), "new": new, "computed": computed}
rows = [(name, f"{count:,}", f"{count / new:.2f}") for name, count in counts.items()]
text = f"{len(reviews)} programs took {len(steps)} steps in {seconds:.1f} s ({hardware()}).\n\n"
text += table(["tokens", "count", "against new"], rows)
print(text) if sys.argv[1:] else publish("programs", text)
