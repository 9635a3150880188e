"""Corpora on other machines: URLs, the Hugging Face Hub and RedPajama."""
