"""Run a command, and print the most host memory that it and its children held at one time.

python tools/peak_memory.py llmctl build --model CHECKPOINT --output ENGINE

`resident` counts the pages of mapped files, such as libraries and weights, which the system can take back.
`anonymous` does not. Both are sampled every 50 ms.
"""

import json
import sys
import time
from contextlib import suppress

import psutil


def main() -> None:
    command, resident, anonymous = psutil.Popen(sys.argv[1:]), 0, 0
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            sizes = [each.memory_info() for each in (command, *command.children(recursive=True))]
            resident = max(resident, sum(size.rss for size in sizes))
            anonymous = max(anonymous, sum(size.rss - size.shared for size in sizes))
        time.sleep(0.05)
    print(json.dumps({"resident_bytes": resident, "anonymous_bytes": anonymous}))
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()
