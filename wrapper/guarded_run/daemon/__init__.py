"""Submits jobs, and looks after them from outside."""
