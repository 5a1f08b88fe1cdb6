"""The fast loop: continuous batching over a paged KV cache. Start at engine.py, then scheduler.py."""
