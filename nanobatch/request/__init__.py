"""What is asked and what comes back. Start at options.py."""
