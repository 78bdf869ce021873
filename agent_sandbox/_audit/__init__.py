"""The record of what sandboxes do: events, the log file that holds them, and spans."""
