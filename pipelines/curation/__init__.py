"""Steps: what is done to a record between reading and tokenizing it."""
