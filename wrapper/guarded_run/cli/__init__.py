"""The command line: one module for each subcommand."""

# Each is a module here with `add_arguments(parser)`, `run(arguments) -> int` and `EXAMPLES`.
SUBCOMMANDS = {
    "explain": "diagnose existing logs",
    "check": "find launch mistakes before they cost an allocation",
    "status": "show live and past runs",
    "logs": "print a run's output",
    "stacks": "show a live job's stacks, grouped",
    "report": "write a self-contained report.html",
    "replay": "show what the guard would have done",
    "submit": "submit a job script, ready for requeueing",
    "daemon": "look after submitted jobs from outside",
    "nodes": "list and clear the remembered bad nodes",
    "completion": "print a shell completion script",
}
