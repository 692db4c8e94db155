"""Arguments, environment variables and display."""
