"""Finding the bad node from tests of pairs. All of it is pure."""
