"""Makes the endpoints by which this account's processes talk, and says who is at the other end."""

import sys

if sys.platform == "win32":
    from veizik_base.platform.windows.sockets import *
else:
    from veizik_base.platform.linux.sockets import *
