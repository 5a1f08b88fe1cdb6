"""Files in: from bytes to Requests. Start at prompts.py."""
