"""One module per workload. Its `run()` fills a report, and its docstring is the method on the page."""
