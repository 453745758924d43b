"""Launch, find, change and remove clusters."""
