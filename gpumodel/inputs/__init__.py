"""What a user describes: GPU, Cluster, Model and Training, with names as people type them."""
