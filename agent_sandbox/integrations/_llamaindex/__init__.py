"""The inside of the LlamaIndex integration."""
