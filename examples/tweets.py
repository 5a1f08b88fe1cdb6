"""Turn tweets into instances of a Pydantic model: python examples/tweets.py (needs pydantic)

The schema guarantees the form of each answer. Whether the answer is true is up to the model.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from nanobatch import generate, load


class Report(BaseModel):
    city: str = Field(max_length=30)
    mood: Literal["happy", "angry"]


# A constraint is not shown to the model, so the prompt must still say what is wanted. Examples say it best.
TEMPLATE = """Tweet: Lost my luggage in Denver and nobody will help. Awful.
JSON: {"city": "Denver", "mood": "angry"}

Tweet: Sunset over Rome with good friends, I love it here
JSON: {"city": "Rome", "mood": "happy"}

Tweet: {tweet}
JSON:"""

model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
tweets = Path(__file__).with_name("tweets.txt").read_text(encoding="utf-8").splitlines()
rows = [{"tweet": tweet} for tweet in tweets]
results = generate(model, tokenizer, rows, template=TEMPLATE, chat=False, json_schema=Report, max_new_tokens=60)

reports = []
for tweet, result in zip(tweets, results, strict=True):
    if result.parsed is None:  # it failed, or was closed at the token limit: valid, but not the model's own answer
        print(f"{'no report: ' + (result.error or 'cut short'):42} {tweet}")
    else:
        reports.append(result.parsed)
        print(f"{result.parsed!r:42} {tweet}")
