"""A verdict to a plan: the per-cause policy, budgets and resume safety. Pure."""
