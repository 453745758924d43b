"""From a run folder to findings, a verdict and a record."""
