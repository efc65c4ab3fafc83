"""The network interface on which the ranks reach each other.

Left alone, gloo listens on the address of the host's name, which Debian and Ubuntu map to 127.0.1.1.
"""

import ipaddress
import socket
import sys

import psutil
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _address_towards(host: str) -> str:
    """This machine's address on the route to the host. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0].partition("%")[0]
        except OSError:  # such as an IPv6 address on a network that has none
            continue
    raise OSError(f"there is no route to {host}: check MASTER_ADDR")


def interface_to_peers(store: dist.Store, master: str, rank: int, size: int) -> str:
    """Collective.

    The master's own node may reach it by loopback, and then takes the route to another node.
    """
    store.set(f"address/{rank}", own := _address_towards(master))
    if ipaddress.ip_address(own).is_loopback:
        others = (address.decode() for address in store.multi_get([f"address/{n}" for n in range(size)]))
        if (peer := next((a for a in others if not ipaddress.ip_address(a).is_loopback), None)) is None:
            return LOOPBACK
        own = _address_towards(peer)
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, found in interfaces if own in (a.address.partition("%")[0] for a in found))
