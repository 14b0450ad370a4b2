"""Hosts in network namespaces of their own, behind links of limited rate and added delay.

It needs Linux, root and iproute2. The hosts reach only one another. Their packets pass through a
switch in this process, since not every kernel has `netem`; TCP runs as it would on a real link.
"""

import fcntl
import heapq
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

INTERFACE = "link0"
# From <linux/if_tun.h>. With these flags the kernel hands over up to 64 KB of segments at once.
SET_INTERFACE, SET_OFFLOAD = 0x400454CA, 0x400454D0
PLAIN_IP_WITH_HEADER, CHECKSUM_AND_SEGMENTS = 0x5001, 0x3
HEADER_BYTES = 10
# Ethernet, IP and TCP take 90 bytes on the wire for each 1,448 of data.
SEGMENT_BYTES, FRAMING_BYTES = 1448, 90
# A packet that would have to wait longer than this is dropped.
QUEUE_SECONDS = 0.1


@dataclass(frozen=True)
class Link:
    """The rate holds for each direction. A packet takes the larger delay of its two ends."""

    megabits: float
    delay_ms: float

    def __str__(self) -> str:
        return f"{self.megabits:g} Mbit/s, {self.delay_ms:g} ms"


@dataclass
class Host:
    namespace: str
    address: str
    link: Link
    tunnel: int
    # Until when each direction of its link is taken.
    sending_until: float = 0
    receiving_until: float = 0
    # With their framing.
    sent_bytes: int = 0
    received_bytes: int = 0


class Network:
    def __init__(self, stack: ExitStack, links: list[Link]) -> None:
        self._stack = stack
        self.hosts = [self._add_host(number, link) for number, link in enumerate(links, 1)]
        self.cuts: set[tuple[str, str]] = set()  # Packets from one address to another are lost.
        self._is_open = True
        switch = threading.Thread(target=self._switch)
        switch.start()
        stack.callback(switch.join)
        stack.callback(setattr, self, "_is_open", False)

    def start(
        self, host: Host, command: list[str], variables: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[str]":
        """The process is killed when the network closes."""
        command = ["ip", "netns", "exec", host.namespace, *command]
        process = subprocess.Popen(command, env={**os.environ, **variables}, text=True, **options)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _add_host(self, number: int, link: Link) -> Host:
        name, address = f"lockstep{os.getpid() % 1000}-{number}", f"10.74.0.{number}"
        _ip(f"netns add {name}")
        self._stack.callback(_ip, f"netns delete {name}")
        tunnel = os.open(Path("/dev/net/tun"), os.O_RDWR)
        self._stack.callback(os.close, tunnel)
        request = struct.pack("16sH22x", name.encode(), PLAIN_IP_WITH_HEADER)
        fcntl.ioctl(tunnel, SET_INTERFACE, request)
        fcntl.ioctl(tunnel, SET_OFFLOAD, CHECKSUM_AND_SEGMENTS)
        _ip(f"link set {name} netns {name} name {INTERFACE}")
        _ip(f"-netns {name} address add {address}/24 dev {INTERFACE}")
        for interface in (INTERFACE, "lo"):
            _ip(f"-netns {name} link set {interface} up")
        return Host(name, address, link, tunnel)

    def _switch(self) -> None:
        by_tunnel = {host.tunnel: host for host in self.hosts}
        by_address = {socket.inet_aton(host.address): host for host in self.hosts}
        # A packet books its target's link only once it has its turn on its source's. Booked sooner,
        # it would hold up the packets of other hosts that get there first.
        queued: list[tuple[float, int, Host, Host, bytes]] = []
        under_way: list[tuple[float, int, int, bytes]] = []
        order = count()
        while self._is_open:
            due = [heap[0][0] for heap in (queued, under_way) if heap]
            wait = max(0, min(due) - time.monotonic()) if due else 0.1
            for tunnel in select.select(by_tunnel, [], [], wait)[0]:
                packet, source = os.read(tunnel, 1 << 17), by_tunnel[tunnel]
                target = by_address.get(packet[HEADER_BYTES + 16 : HEADER_BYTES + 20])
                is_connected = target and (source.address, target.address) not in self.cuts
                if target and is_connected and (leaves := _send(source, len(packet))):
                    heapq.heappush(queued, (leaves, next(order), source, target, packet))
            while queued and queued[0][0] <= time.monotonic():
                leaves, _, source, target, packet = heapq.heappop(queued)
                if arrival := _receive(source, target, leaves, len(packet)):
                    heapq.heappush(under_way, (arrival, next(order), target.tunnel, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                with suppress(BlockingIOError):
                    os.write(*heapq.heappop(under_way)[2:])


def _send(source: Host, size: int) -> float | None:
    """Books the source's link. Returns when the packet starts out, or None if it is dropped."""
    now = time.monotonic()
    leaves = max(now, source.sending_until)
    if leaves > now + QUEUE_SECONDS:
        return None
    source.sent_bytes += _wire_bytes(size)
    source.sending_until = leaves + _seconds(source, size)
    return leaves


def _receive(source: Host, target: Host, leaves: float, size: int) -> float | None:
    """Books the target's link. Returns when the packet has arrived, or None if it is dropped."""
    enters = max(leaves, target.receiving_until)
    if enters > leaves + QUEUE_SECONDS:
        return None
    target.received_bytes += _wire_bytes(size)
    target.receiving_until = enters + _seconds(target, size)
    delay = max(source.link.delay_ms, target.link.delay_ms) / 1000
    return max(leaves + _seconds(source, size), target.receiving_until) + delay


def _wire_bytes(size: int) -> int:
    payload = max(0, size - HEADER_BYTES - 52)
    return payload + max(1, -(-payload // SEGMENT_BYTES)) * FRAMING_BYTES


def _seconds(host: Host, size: int) -> float:
    return _wire_bytes(size) * 8e-6 / host.link.megabits


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def network(links: list[Link]) -> Iterator[Network]:
    """One host for each link."""
    with ExitStack() as stack:
        yield Network(stack, links)
