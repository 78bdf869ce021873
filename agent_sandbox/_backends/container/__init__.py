"""Docker or Podman, by its command line. Nothing here may need Linux on our own side."""
