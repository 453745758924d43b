"""The test of the GPUs themselves: the program that nodes run, and the judging of its output."""
