"""The user's container image: pulling it, starting it, and saying what it lacks."""
