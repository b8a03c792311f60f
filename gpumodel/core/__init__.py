"""The model: hardware, workload and timing. It needs NumPy alone, and returns numbers."""
