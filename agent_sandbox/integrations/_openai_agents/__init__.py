"""The inside of the OpenAI Agents integration."""
