"""A launch command as data: launchers, frameworks, corrections and checks. Pure."""
