"""Plan jobs, run them, and collect their results."""
