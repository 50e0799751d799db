"""Byte counts of TCP connections, from the kernel's sock_diag: /proc/PID/io leaves out send and recv."""

import ipaddress
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from guarded_run.probing.processes import Process

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _INET_DIAG_INFO = 4, 20, 0x301, 2
_LISTEN = 10
_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << _LISTEN  # established, half closed, listening
_WEB_PORTS = (80, 443)
_UNASKED_MS = 200


class Connection(NamedTuple):
    listening: bool
    address: bytes
    port: int
    peer: bytes
    peer_port: int
    sent: int = 0
    received: int = 0
    quiet_before_receiving_ms: int = 0

    @property
    def host(self) -> str:
        return str(_address(self.address))

    @property
    def is_download(self) -> bool:
        """Data keeps coming though we ask for none. Telemetry and keep-alives go both ways."""
        return self.quiet_before_receiving_ms >= _UNASKED_MS and self.received > 2 * self.sent

    @property
    def awaits_answer(self) -> bool:
        return self.quiet_before_receiving_ms < 0

    @property
    def may_reach_other_ranks(self) -> bool:
        if self.listening or self.peer == self.address or self.peer_port in _WEB_PORTS:
            return False
        return not _address(self.peer).is_loopback


def _address(packed: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(packed.removeprefix(bytes(10) + b"\xff\xff"))


def connections() -> dict[str, Connection] | None:
    """By the name that /proc/PID/fd gives each. None if the kernel does not say."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
            link.settimeout(1)
            return dict(
                _parse(row) for family in (socket.AF_INET, socket.AF_INET6) for row in _dump(link, family)
            )
    except OSError:
        return None


def of(processes: Iterable[Process], known: Mapping[str, Connection]) -> list[Connection]:
    names = {name for process in processes for name in process.open_files.values()}
    return [known[name] for name in names if name in known]


def _dump(link: socket.socket, family: int) -> Iterator[bytes]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _STATES)
    link.send(struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
    while True:
        data, offset = link.recv(1 << 16), 0
        while offset < len(data):
            length, kind = struct.unpack_from("=IH", data, offset)
            if kind != _SOCK_DIAG_BY_FAMILY:  # the end, with an error number
                if (error := -struct.unpack_from("=i", data, offset + 16)[0]) and family == socket.AF_INET:
                    raise OSError(error, "sock_diag")
                return
            yield data[offset + 16 : offset + length]
            offset += length + 3 & ~3


def _parse(row: bytes) -> tuple[str, Connection]:
    """A `struct inet_diag_msg`, then attributes, of which one is a `struct tcp_info`."""
    size = 4 if row[0] == socket.AF_INET else 16
    port, peer_port = struct.unpack_from("!HH", row, 4)
    (inode,) = struct.unpack_from("=I", row, 68)
    traffic: tuple[int, ...] = ()
    offset = 72
    while offset + 4 <= len(row) and not traffic:
        length, kind = struct.unpack_from("=HH", row, offset)
        if kind == _INET_DIAG_INFO and length >= 140:
            sent_ago, received_ago, sent, received = struct.unpack_from("=44xI4xI64xQQ", row, offset + 4)
            traffic = sent, received, sent_ago - received_ago
        offset += max(length, 4) + 3 & ~3
    connection = Connection(
        row[1] == _LISTEN, row[8 : 8 + size], port, row[24 : 24 + size], peer_port, *traffic
    )
    return f"socket:[{inode}]", connection
