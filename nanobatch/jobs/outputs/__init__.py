"""Files out: JSON Lines, or a table with the input's columns. Start at output.py."""
