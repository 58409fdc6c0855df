"""Finds which of the shared libraries that a pack needs are missing from this system."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.libraries import *
else:
    from veizik_base.platform.linux.libraries import *
