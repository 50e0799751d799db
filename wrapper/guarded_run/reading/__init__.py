"""Bytes to observations: rules, progress and rank prefixes. Pure."""
