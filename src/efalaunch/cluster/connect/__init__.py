"""Reach the nodes of a cluster: routes, keys and trust."""
