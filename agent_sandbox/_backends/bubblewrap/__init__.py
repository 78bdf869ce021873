"""Bubblewrap: namespaces, seccomp and Landlock on the host's own kernel, for trusted code."""
