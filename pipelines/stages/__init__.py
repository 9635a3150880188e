"""The stages that job.py lists, as plain functions. Each names its own in `ACTIONS`."""
