"""Tar and zip archives, which are streamed like folders and never unpacked."""
