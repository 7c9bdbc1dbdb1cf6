"""What the model answers: a prompt from the history, the work on it, and the response's events."""
