"""What rewritten code runs on. `runtime` is all that it sees."""
