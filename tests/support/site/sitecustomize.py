"""Makes the garbage collector run rarely in every Python that a test starts.

Walking torch's objects, during imports, compilation and exit, is much of a short job's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
