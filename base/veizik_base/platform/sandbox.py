"""Confines a child process, as far as this system can."""

import sys

from veizik_base.platform.access import Access as Access

if sys.platform == "win32":
    from veizik_base.platform.windows.sandbox import *
else:
    from veizik_base.platform.linux.sandbox import *
