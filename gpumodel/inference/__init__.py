"""Inference: prefill, decode and the KV cache."""
