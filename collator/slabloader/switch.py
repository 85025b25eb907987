"""The one switch between the native path (Linux) and the portable one (everywhere else).

No compiled module is imported while NATIVE is false, because none is built outside Linux.
"""

import os
import sys

NATIVE = sys.platform == "linux" and os.environ.get("SLABLOADER_PORTABLE") != "1"
