"""What every layer needs of its process: events, the terminal, worker processes, the running code."""
