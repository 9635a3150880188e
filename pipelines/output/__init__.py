"""The output folder: a draft of the dataset, who may publish it, and how."""
