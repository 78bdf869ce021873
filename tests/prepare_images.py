"""Builds what the tests will boot on Firecracker, ahead of a host that has no network."""

import sys

from agent_sandbox import Image
from agent_sandbox._backends import backend_named
from agent_sandbox._cli.console import showing_progress

if __name__ == "__main__":
    images = [Image.minimal()]
    if "--slow" in sys.argv:
        images += [Image(), Image(packages=(), programs=["node", "Rscript"])]
    with showing_progress("Building"):
        for image in images:
            backend_named("firecracker").prepare(image)
