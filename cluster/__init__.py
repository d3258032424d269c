"""Runs a whole cluster on one machine, for `scripts/cluster`, the tests and the benchmarks. Not for production."""
