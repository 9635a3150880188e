"""The job's stages as plain functions. `job.py` connects them with Beam."""
