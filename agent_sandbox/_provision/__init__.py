"""Gets programs onto this host and keeps what was built, without root."""
