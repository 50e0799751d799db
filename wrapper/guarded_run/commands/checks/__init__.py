"""Finds mistakes in a launch before it runs."""
