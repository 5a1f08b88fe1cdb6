"""From a prompt to its rows, and from logits to their next tokens. Start at start.py, then row.py."""
