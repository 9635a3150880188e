"""Where documents come from, and how their files are read."""
