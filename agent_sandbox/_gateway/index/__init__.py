"""A package index for the guest's pip. It mirrors the allowed packages of the host's indexes."""
