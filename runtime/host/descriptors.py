"""Room for many connections."""

import resource

WANTED = 2**16


def raise_descriptor_limit() -> None:
    """The usual soft limit, 1,024, is less than one large batch has connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 < hard < WANTED else max(soft, WANTED), hard))
