"""Direct drivers of each code agent, as baselines for Wakeline's overhead."""
