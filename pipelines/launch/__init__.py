"""What runs once, in the process that starts a build: from `DataConfig` to what the stages need."""
