"""Other people's protocols: an OpenAI-compatible server (app.py), and lm-evaluation-harness (harness.py)."""
