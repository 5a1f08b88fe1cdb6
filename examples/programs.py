"""200 programs that each choose, branch and explain, over one Engine: python examples/programs.py

Each is a plain `async def`, and their steps share batches. A step sends its whole chat; only what is new is computed.
"""

import asyncio

from nanobatch import Engine, load

THINGS = ["kettle", "toaster", "lamp", "radio", "blender", "fan", "heater", "camera", "printer", "clock"]
PRODUCTS = [f"The {thing}" for thing in THINGS]
REMARKS = ["works perfectly", "broke on the first day", "is the best I have owned", "smells of burnt plastic"]
ENDINGS = ["", " I bought it in May.", " It was a present.", " It is my second one.", " I ordered it online."]
REVIEWS = [f"{product} {remark}.{ending}" for product in PRODUCTS for remark in REMARKS for ending in ENDINGS]
QUESTION = "Review: {}\nIs this review positive or negative?"
EXAMPLES = [  # without them, so small a model calls every review positive
    {"role": "user", "content": QUESTION.format("The chair is very comfortable.")},
    {"role": "assistant", "content": "Positive"},
    {"role": "user", "content": QUESTION.format("The tent leaks and the zip is stuck.")},
    {"role": "assistant", "content": "Negative"},
]


async def ask(engine, chat, question, **options):
    """One step: the answer, and the chat with this turn added. The old chat stays as it is, so it can fork."""
    chat = [*chat, {"role": "user", "content": question}]
    [result] = await engine.agenerate({"messages": chat}, **options)
    if result.error:
        raise ValueError(result.error)
    return result.text, [*chat, {"role": "assistant", "content": result.text}]


async def triage(engine, review):
    mood, _ = await ask(engine, EXAMPLES, QUESTION.format(review), choices=["Positive", "Negative"])
    about, chat = await ask(engine, [], f'A customer wrote: "{review}"\nWhich product is it about?', choices=PRODUCTS)
    why, note = ("unhappy", "an apology") if mood == "Negative" else ("happy", "a thank-you note")
    (reason, _), (reply, _) = await asyncio.gather(  # two steps at once, from the same chat
        ask(engine, chat, f"Why is the customer {why}?", stop=".", max_new_tokens=32),
        ask(engine, chat, f"Write {note} to this customer, in one sentence.", stop=".", max_new_tokens=32),
    )
    return {"review": review, "mood": mood, "about": about, "reason": reason, "reply": reply}


async def triage_all(engine, reviews):
    return await asyncio.gather(*(triage(engine, review) for review in reviews))


if __name__ == "__main__":
    with Engine(*load("HuggingFaceTB/SmolLM2-135M-Instruct")) as engine:
        print(*asyncio.run(triage_all(engine, REVIEWS)), sep="\n")
