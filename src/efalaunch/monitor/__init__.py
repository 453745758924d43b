"""Judging running nodes without loading them, once or again and again."""
