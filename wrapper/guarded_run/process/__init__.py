"""Launching, relaying, tailing and stopping the job on this machine."""
