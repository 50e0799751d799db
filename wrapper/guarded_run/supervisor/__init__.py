"""Wires the pure core to a live job."""
