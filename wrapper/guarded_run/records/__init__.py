"""The run folder: journal, summaries, output copies, redaction and notifications."""
