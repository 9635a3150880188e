"""Which datasets a loader reads, and how much of each."""
