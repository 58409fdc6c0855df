"""Everything that differs between operating systems.

A module here holds what is common, and takes the rest from its namesake in `linux` or `windows`.
"""
