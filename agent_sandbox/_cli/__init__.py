"""The `agent-sandbox` command."""
