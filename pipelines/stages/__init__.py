"""The job's stages as plain functions. `runners/` connects them with Beam."""
