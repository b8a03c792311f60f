"""What it costs: the roofline, collectives, the schedule of a step, memory and ranges."""
