"""What really runs: the table of routes, and the metrics."""
