"""The job's other nodes: probing, sweeping, and guards that follow node 0's."""
