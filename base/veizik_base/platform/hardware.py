"""Finds the cores and memory that this process may really use, inside a container too."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.hardware import *
else:
    from veizik_base.platform.linux.hardware import *
