"""What you have: a GPU, a host, a cluster and its links."""
