"""What you run: a model, its operators, and training or inference settings."""
