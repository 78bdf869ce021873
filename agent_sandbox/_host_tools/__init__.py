"""The application's tools, which the code in a guest calls and which run on the host."""
