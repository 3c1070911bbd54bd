"""Keeps a process off the network, since OpenOOD downloads whatever it misses."""

import sys


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        raise ConnectionRefusedError(f"Tests may not reach {arguments[0]}.")


sys.addaudithook(_refuse_other_hosts)
