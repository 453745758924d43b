"""One file for each command, with a function of the same name. cli/main.py finds them."""
