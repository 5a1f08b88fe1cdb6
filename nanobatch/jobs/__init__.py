"""The command line and long jobs: a file of prompts in, a file of results out. Start at cli.py."""
