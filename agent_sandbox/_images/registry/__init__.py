"""Pulls OCI images from registries."""
