"""When on PYTHONPATH, blocks and logs a Python process's traffic to any non-loopback host."""

import gc
import os
import sys

_LOOPBACK_PREFIXES = ("127.", "::1", "::ffff:127.", "localhost")


def _block_outbound_traffic(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host and not str(host).startswith(_LOOPBACK_PREFIXES) and host != os.uname().nodename:
        with open(os.environ["OUTBOUND_LOG"], "a") as log:  # noqa: PTH123
            log.write(f"{sys.argv[0]}: {event} {host}\n")
        raise OSError(f"the tests allow no traffic to {host}")


sys.addaudithook(_block_outbound_traffic)
gc.set_threshold(50_000)  # Shortens the imports of Ray's and MLflow's processes by a fifth.
