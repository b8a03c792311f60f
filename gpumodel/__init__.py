"""How long a training step takes, where the time goes, and when the links set the pace."""
