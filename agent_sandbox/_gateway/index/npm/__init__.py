"""The registry for npm."""
