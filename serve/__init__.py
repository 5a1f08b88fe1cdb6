"""An OpenAI-compatible server and a back end for lm-evaluation-harness, both built on the library.

command.py     `python generate.py serve`: its flags, and starting and stopping
app.py         OpenAI's routes over one Engine; request/openai_bodies.py and openai_replies.py translate
streams.py     a reply as server-sent events
guards.py      the API key, the size of a body, and clients that leave or stall
connection.py  closing the connection of a client that has stopped reading
harness.py     a back end for lm-evaluation-harness
"""
