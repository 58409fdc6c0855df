"""Leads the `veizik` command to the client in use."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.links import *
else:
    from veizik_base.platform.linux.links import *
