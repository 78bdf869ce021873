"""What the LangChain tool and the deepagents backend share."""
