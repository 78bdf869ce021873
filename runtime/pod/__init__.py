"""What runs in a Kubernetes pod: the guest program in one container, and its link in another."""

GUEST_ADDRESS = "\0agent-microvm-guest"
# Only the link's container has this folder, so the code cannot reach the socket.
LINK_ADDRESS = "/run/link"
MANIFEST = "/etc/sandbox-pod.json"
