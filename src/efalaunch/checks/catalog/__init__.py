"""The subjects of the node checks, one to a module."""
