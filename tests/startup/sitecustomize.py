"""Python runs this in each process that a test starts. The collector takes a third of the libraries' import time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
