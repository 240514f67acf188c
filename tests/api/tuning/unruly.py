"""A workbench that fails as it is told to. It imports no torch, so that its process starts quickly."""

import logging
import os
import resource
import signal
import time
from pathlib import Path


class Unruly:
    def rates(self, how):
        if how == "raise":
            raise ValueError("no")
        if how == "abort":
            print("last words", flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(how, Path) and how.exists():
            how.unlink()
            os._exit(1)
        if how == "hang":
            time.sleep(60)
        logging.getLogger("llmctl.engine").warning("mind %s", "this")
        return os.getpid()
