"""A GPU, a model and training settings as the numbers that the core reads, with every default filled in."""
