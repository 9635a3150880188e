"""Datasets on the Hugging Face Hub: which files they have, and which of them `datasets` has to read."""
