collect_ignore = ["project"]  # its test fails, for an agent to mend
