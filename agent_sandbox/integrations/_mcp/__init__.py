"""The parts of the MCP integration."""
