"""Names this machine, its processor and its C library."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.machine import *
else:
    from veizik_base.platform.linux.machine import *
