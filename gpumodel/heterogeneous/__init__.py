"""Training on mixed GPUs: load balancing, and a step that waits for the slowest card."""
