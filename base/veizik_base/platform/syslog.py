"""Tells the machine's syslog who started which model, and whether that was allowed."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.syslog import *
else:
    from veizik_base.platform.linux.syslog import *
