"""Shares the processors between the engine's threads and other programs."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.contention import *
else:
    from veizik_base.platform.linux.contention import *
