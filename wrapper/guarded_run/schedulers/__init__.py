"""One small adapter for each scheduler, behind one protocol."""
