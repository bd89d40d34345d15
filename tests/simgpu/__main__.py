"""``python -m tests.simgpu COMMAND...`` runs any command on the simulated GPU."""

import os
import sys

from tests.simgpu import library

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.simgpu COMMAND...")
if lacking := library.missing():
    sys.exit(f"The simulated GPU needs {lacking}.")
os.execvpe(sys.argv[1], sys.argv[1:], library.environment())
