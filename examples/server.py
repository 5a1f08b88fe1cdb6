"""OpenAI's routes and one of your own, whose callers all share batches: python examples/server.py

    curl '127.0.0.1:8000/mood?text=What+a+wonderful+day'
    curl 127.0.0.1:8000 -d '{"prompt": "What is the capital of France?", "max_new_tokens": 20}'

It needs `pip install fastapi uvicorn`. For OpenAI's routes alone, `nanobatch serve` is enough.
"""

import uvicorn

from nanobatch import Engine, load
from nanobatch.serve.app import make_app

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOODS = {"happy": "I won the race!", "angry": "You broke it on purpose!", "sad": "I feel so lonely."}
TEMPLATE = "".join(f"Text: {example}\nMood: {mood}\n\n" for mood, example in MOODS.items()) + "Text: {text}\nMood:"
engine = Engine(*load(NAME))
app = make_app(engine, NAME)


@app.get("/mood")
async def mood(text: str):
    [result] = await engine.agenerate({"text": text}, template=TEMPLATE, chat=False, choices=[*MOODS])
    return {"error": result.error} if result.error else {"mood": result.text, "probability": result.probability}


# Last, as it matches everything: a row such as {"prompt": "Hi"} may be posted to any path that is left.
app.add_route("/{path:path}", app.state.service, methods=["POST"])

if __name__ == "__main__":
    with engine:
        uvicorn.run(app, host="127.0.0.1", port=8000)
