"""One small process for each host process, which cleans up after it however it ends.

The supervisor kills the supervised processes, runs the clean-up commands, and removes the host
process's private folder. It also enforces the limits that no kernel does. As a process of its own,
it still acts when the host process is busy, stopped or killed.

`client`, `handle` and `private_folder` run in the host process, and `messages` in both. The rest
runs in the supervisor, and imports only the standard library and the codec. Supervising a process
needs Linux. Everything else works on any system.
"""
