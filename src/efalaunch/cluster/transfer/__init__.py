"""Copying files to a cluster's nodes, and from them."""
