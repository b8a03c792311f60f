"""What lets one formula time a single scenario or a whole table of them. Nothing here is about training."""
