"""A helper process that starts commands by vfork. Under gVisor a fork costs twice a shell's start.

vfork cannot change the user, so the parent must be the code's user for that moment, in which the
code may signal it. The guest program cannot risk that, and the spawner can be replaced.
"""
