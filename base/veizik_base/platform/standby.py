"""Runs a command in a process that has made its imports already, where the system can fork."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.standby import *
else:
    from veizik_base.platform.linux.standby import *
