"""Holds files open, and gives them paths that no rename or deletion can redirect."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.open_files import *
else:
    from veizik_base.platform.linux.open_files import *
