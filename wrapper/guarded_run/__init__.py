"""A supervisor for distributed training jobs."""
