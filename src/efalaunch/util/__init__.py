"""Text, durations, threads and redaction: plumbing that knows nothing of clusters."""
