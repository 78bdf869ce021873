"""Firecracker: a microVM with a Linux kernel of its own."""
