"""Working with files: what the builder and the loader both need."""
