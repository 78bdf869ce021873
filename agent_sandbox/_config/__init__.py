"""The options of a sandbox, and the checks of what an application passes."""
