"""Families that the lesson lacks. families.py has the table, and adds it to model.py's."""
