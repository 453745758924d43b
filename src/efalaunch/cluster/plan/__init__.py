"""What a launch will do, and whether it should. Nothing here creates anything."""
