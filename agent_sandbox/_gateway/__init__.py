"""A guest's only way out. It runs on the host, and trusts nothing that the guest says."""
