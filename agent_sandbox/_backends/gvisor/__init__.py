"""gVisor: a kernel in user space, for hosts without KVM."""
