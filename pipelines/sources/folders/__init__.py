"""Which of the files in a folder or an archive are the corpus."""
