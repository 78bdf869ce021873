"""`Sandbox`, and the parts behind it. All coroutines here run on the core loop."""
