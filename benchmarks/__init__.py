"""Benchmarks of Wakeline and its peers. Run `python -m benchmarks [NAME...]`."""
