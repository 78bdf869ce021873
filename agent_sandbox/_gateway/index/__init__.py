"""A package index for the guest's pip, which offers what the policy allows of the host's own."""
