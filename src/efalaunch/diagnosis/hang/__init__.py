"""Finds the ranks that a hung job waits for, from watchdog lines, dumps and RAS reports."""
