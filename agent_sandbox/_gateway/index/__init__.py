"""The package indexes that a guest sees: one for each installer, all served by the host."""
