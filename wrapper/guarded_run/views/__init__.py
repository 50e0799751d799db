"""What people see of a run: its status, its output, its stacks and its report."""
