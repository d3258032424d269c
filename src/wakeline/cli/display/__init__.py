"""Prints API responses as text. The models are imported only for type checking, so `--help` is fast."""
