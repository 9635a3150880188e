"""Each stage of the job, as plain functions. transforms.py connects them with Beam."""
