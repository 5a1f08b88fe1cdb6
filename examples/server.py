"""OpenAI's routes and one of your own, whose callers all share batches: python examples/server.py

    curl '127.0.0.1:8000/mood?text=What+a+day'
    curl 127.0.0.1:8000 -d '{"prompt": "What is the capital of France?", "max_new_tokens": 20}'

It needs `pip install fastapi uvicorn`. For OpenAI's routes alone, `nanobatch serve` is enough.
"""

import uvicorn

from nanobatch import Engine, load
from nanobatch.serve.app import make_app

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
engine = Engine(*load(NAME))
app = make_app(engine, NAME)


@app.get("/mood")
async def mood(text: str):
    question = f"Is the writer happy, sad or angry?\n\n{text}"
    [result] = await engine.agenerate(question, chat=True, choices=["happy", "sad", "angry"], rank_choices=True)
    return result.choice_probs or {"error": result.error}


# Last, as it matches everything: a row such as {"prompt": "Hi"} may be posted to any path that is left.
app.add_route("/{path:path}", app.state.service, methods=["POST"])

if __name__ == "__main__":
    with engine:
        uvicorn.run(app, host="127.0.0.1", port=8000)
