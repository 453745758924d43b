"""Start, follow, wait for and kill long commands on nodes."""
