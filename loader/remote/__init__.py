"""Datasets on other machines, read through a local cache."""
