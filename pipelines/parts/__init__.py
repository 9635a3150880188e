"""Parts: the files in which tokens wait between the stages, and what the stages know of them."""
