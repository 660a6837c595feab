"""Nodes on one machine, each in a network namespace, with the kernel's byte counters and links that can be slowed.

It needs Linux and iproute2, and root or `unshare -rn`.
"""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

INTERFACE, SUBNET = "eth0", "10.77.0"


@functools.cache
def available() -> bool:
    probe = ["unshare", "-n", "ip", "link", "add", "probe", "type", "bridge"]
    return (
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and not subprocess.run(probe, capture_output=True).returncode
    )


def _discipline(bytes_a_second: float | None, queue_bytes: int) -> str:
    if not bytes_a_second:
        return "pfifo"
    burst = max(4000, int(bytes_a_second / 500))  # The bucket fills while a step computes, so it holds only 2 ms.
    return f"tbf rate {int(8 * bytes_a_second)}bit burst {burst} limit {queue_bytes}"


def limit_command(bytes_a_second: float | None) -> str:
    """Return what limits the sending of the node that runs it."""
    return f"tc qdisc replace dev {INTERFACE} root {_discipline(bytes_a_second, 8_000_000)}"


class Network:
    """Traffic between the ranks of one node stays on its loopback, so only what crosses between nodes is counted."""

    def __init__(self, nodes: int, round_trip_ms: float = 0) -> None:
        """A round trip is added to node 0's link."""
        if not available():
            raise SystemExit(
                "Network namespaces are not available. Install iproute2, and run as root or in unshare -rn."
            )
        self.nodes = nodes
        self._processes: list[subprocess.Popen[bytes]] = []
        *self._holders, self._hub = [self._new_namespace() for _ in range(nodes + 1)]
        self._run(self._hub, "ip link add hub type bridge", "ip link set hub up")
        for node, holder in enumerate(self._holders):
            self._run(self._hub, f"ip link add port{node} type veth peer name {INTERFACE} netns {holder}")
            self._run(self._hub, f"ip link set port{node} master hub up")
            self._run(holder, f"ip address add {self.address(node)}/24 dev {INTERFACE}", f"ip link set {INTERFACE} up")
            self._run(holder, "ip link set lo up")
        if round_trip_ms:
            self._delay(round_trip_ms / 2)

    @staticmethod
    def address(node: int) -> str:
        return f"{SUBNET}.{node + 1}"

    def namespace(self, node: int) -> str:
        return f"/proc/{self._holders[node]}/ns/net"

    def inside(self, node: int) -> list[str]:
        """What to put before a command to run it on this node."""
        return ["nsenter", f"--net={self.namespace(node)}", "env", f"GLOO_SOCKET_IFNAME={INTERFACE}"]

    def sent(self) -> float:
        """The bytes that a node has sent so far, with headers and acknowledgements: the mean over nodes."""
        return sum(self._counters(node)[8] for node in range(self.nodes)) / self.nodes

    def received(self, node: int) -> int:
        return self._counters(node)[0]

    def limit(self, bytes_a_second: float | None) -> None:
        """Limit what each node can send."""
        for holder in self._holders:
            self._run(holder, limit_command(bytes_a_second))

    def limit_both_ways(self, node: int, bytes_a_second: float) -> None:
        """Limit one node's link, with queues of half a second."""
        discipline = _discipline(bytes_a_second, int(bytes_a_second / 2))
        self._run(self._holders[node], f"tc qdisc replace dev {INTERFACE} root {discipline}")
        self._run(self._hub, f"tc qdisc replace dev port{node} root {discipline}")

    def allow_only_outbound(self, node: int) -> None:
        """Drop every connection that another node opens to this one, as a NAT does. It needs nftables."""
        chain = "nft add chain inet firewall input { type filter hook input priority 0 ; }"
        rule = f"nft add rule inet firewall input iifname {INTERFACE} tcp flags & (syn|ack) == syn drop"
        self._run(self._holders[node], "nft add table inet firewall", chain, rule)

    def separate(self, first: int, second: int, apart: bool = True) -> None:
        """Lose all packets between two nodes in silence, by sending them to a card that is not there."""
        for here, there in ((first, second), (second, first)):
            neighbour = f"{self.address(there)} dev {INTERFACE}"
            command = f"replace {neighbour} lladdr 02:00:00:00:00:01 nud permanent" if apart else f"del {neighbour}"
            self._run(self._holders[here], f"ip neighbour {command}")

    def restart_idle_connections(self, on: int) -> None:
        """By default, TCP forgets its window while a step computes, and takes several round trips to find it again."""
        for holder in self._holders:
            self._run(holder, f"sysctl -qw net.ipv4.tcp_slow_start_after_idle={on}")

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def _counters(self, node: int) -> list[int]:
        table = Path(f"/proc/{self._holders[node]}/net/dev").read_text()
        return list(map(int, table.partition(f"{INTERFACE}:")[2].split()[:16]))

    def _start(self, *command: str) -> int:
        """It reads a pipe of ours, so it ends when this process does, however that happens."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
        self._processes.append(process)
        return process.pid

    def _new_namespace(self) -> int:
        holder, ours = self._start("unshare", "-n", "cat"), os.readlink("/proc/self/ns/net")
        while os.readlink(f"/proc/{holder}/ns/net") == ours:
            time.sleep(0.005)
        return holder

    def _run(self, holder: int, *commands: str) -> None:
        for command in commands:
            subprocess.run(["nsenter", "-t", str(holder), "-n", *command.split()], check=True)

    def _delay(self, one_way_ms: float) -> None:
        # What a delay costs depends on the congestion control. This is Linux's default, whatever this machine's is.
        for holder in self._holders:
            self._run(holder, f"ip route replace {SUBNET}.0/24 dev {INTERFACE} congctl cubic")
        self._run(self._hub, "ip link add near type bridge", "ip link set near up", "ip link set port0 master near")
        for tap, bridge in (("tapa", "near"), ("tapb", "hub")):
            self._run(
                self._hub, f"ip tuntap add {tap} mode tap", f"ip link set {tap} txqueuelen 10000 master {bridge} up"
            )
        relay = [sys.executable, "-I", str(Path(__file__).with_name("relay.py")), "tapa", "tapb", f"{one_way_ms:g}"]
        self._start("nsenter", "-t", str(self._hub), "-n", *relay)
        time.sleep(2)
