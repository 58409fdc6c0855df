"""Changes how the terminal takes keys, and looks at piped input without reading it."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.terminal import *
else:
    from veizik_base.platform.linux.terminal import *
