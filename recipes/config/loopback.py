"""Tell whether an address means this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Return whether a host's name or address, without a port, can only mean this machine."""
    if host.lower() == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
