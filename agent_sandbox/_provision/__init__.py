"""Gets programs and packages onto this host, and runs them, without root."""
