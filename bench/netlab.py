"""Hosts, shaped links and NAT routers, made of network namespaces. Needs root, ip, tc and nft.

    with Lab() as lab:
        server = lab.host(rate=100, delay=0.025)
        laptop = lab.host(lab.nat("drop", rate=50, delay=0.01))
        server.popen([sys.executable, "-m", "zswarm", "node", ...])
        with laptop.entered():
            swarm = Swarm(f"{server.address}:7000", ...)

No link leads out of a lab, and the machine's own interfaces are never touched.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import secrets
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
_TAP_OFFLOADS = 0x01 | 0x02 | 0x04  # TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6
_SEGMENT = 16384  # tbf splits segments that exceed its burst, which costs much CPU
_BRIDGE_MAC = "02:00:00:00:00:01"

NatKind = Literal["drop", "reset", "random"]

# A process of its own removes the namespaces, so that they go even if the lab's owner is killed.
_JANITOR = """
names=
while read -r name && [ -n "$name" ]; do names="$names $name"; done
for name in $names; do
    for pid in $(ip netns pids "$name"); do [ "$pid" = "$1" ] || kill -KILL "$pid"; done
    ip netns delete "$name"
done
"""


class LabError(RuntimeError):
    """A command that builds or changes the lab failed."""


class Traffic(NamedTuple):
    sent: int
    received: int


def available() -> bool:
    tools = all(shutil.which(tool) for tool in ("ip", "tc"))
    return sys.platform == "linux" and os.geteuid() == 0 and tools


def enter(path: str) -> None:
    """Move the calling thread into the network namespace at `path`."""
    with open(path) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {path}")


def _call(command: Sequence[str], script: str = "") -> None:
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
    if done.returncode != 0:
        raise LabError(f"{' '.join(command)} failed: {done.stderr.strip()}\n{script}")


class Host:
    """One namespace. Its interfaces are lo, eth0, eth1 and so on."""

    def __init__(self, lab: Lab, name: str) -> None:
        self.lab = lab
        self.name = name
        self.path = f"/run/netns/{name}"
        self.addresses: list[str] = []
        self.router: Host | None = None  # of the NAT that this host is behind
        self._ports: list[str] = []  # the switch's end of each interface
        _call(["ip", "netns", "add", name])
        self.ip("link set lo up")

    @property
    def address(self) -> str:
        return self.addresses[0] if self.addresses else "127.0.0.1"

    def attach(
        self, network: Network, rate: float | None = None, delay: float = 0.0, loss: float = 0.0
    ) -> str:
        """Add an interface and return its address.

        `rate` is in Mbit/s and `delay` in seconds; both hold in each direction. So the round trip
        between two hosts is twice the sum of their delays. `loss` is the share of arriving packets
        that is dropped at random. It needs a `rate`, and all senders must have a loss too.
        """
        switch, device = self.lab.switch, f"eth{len(self.addresses)}"
        address, port = network.next_port()
        if delay:
            taps = (self._open_tap(device), switch._open_tap(port))
            script = str(Path(__file__).with_name("delayline.py"))
            switch.popen([sys.executable, "-IS", script, *map(str, (*taps, delay))], pass_fds=taps)
            for tap in taps:
                os.close(tap)
        else:
            self.ip(f"link add {device} type veth peer name {port} netns {switch.name}")
        switch.ip(f"link set {port} master {network.bridge} txqueuelen 10000 up")
        self.ip(f"address add {address}/16 dev {device}", f"link set {device} txqueuelen 10000 up")
        if not self.addresses:
            self._route_through(network)
        if rate is not None:
            self._tune_sender(device, f"{network.prefix}.0.0/16 dev {device}", bool(loss))
            self._shape(device, rate)
            switch._shape(port, rate)
        if loss:
            chance = f"numgen random mod 1000000 < {round(loss * 1e6)}"
            self.nft("loss", "filter", "prerouting", f"iifname {device} {chance} drop")
        self.addresses.append(address)
        self._ports.append(port)
        return address

    def release_address(self) -> None:
        """Take eth0's address away. Its connections fall silent, and nobody is told."""
        self.ip("address flush dev eth0")

    def move(self, network: Network) -> str:
        """Plug eth0 into `network`, which may be the same one, and return its new address."""
        self.release_address()
        self.addresses[0], _ = network.next_port()
        self.lab.switch.ip(f"link set {self._ports[0]} master {network.bridge}")
        self.ip(f"address add {self.address}/16 dev eth0")
        self._route_through(network)
        return self.address

    def popen(self, command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        """Start a command here. Closing the lab kills it."""
        process = subprocess.Popen(self.command(command), **options)
        self.lab.processes.append(process)
        return process

    def run(self, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a command here to its end, and capture its output."""
        options = {"capture_output": True, "text": True, "timeout": 60, **options}
        return subprocess.run(self.command(command), **options)

    def command(self, command: Sequence[str]) -> list[str]:
        return ["ip", "netns", "exec", self.name, *command]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put this thread on the host. Sockets and threads that it makes meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as home:
            enter(self.path)
            try:
                yield
            finally:
                enter(f"/proc/self/fd/{home.fileno()}")

    def traffic(self, device: str = "eth0") -> Traffic:
        """The kernel's byte counters. A segment of many packets has its headers counted once."""
        with self.entered():
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        fields = dict(line.strip().split(":") for line in lines[2:])[device].split()
        return Traffic(sent=int(fields[8]), received=int(fields[0]))

    def refuse_incoming(self) -> None:
        """Silently drop connections that others open, as a cloud firewall does."""
        self.nft("firewall", "filter", "input", "iifname != lo ct state new drop")

    def expire_mappings(self) -> None:
        """Make this host's router forget its connections, for good. Needs the conntrack program."""
        if self.router is None:
            raise LabError("this host is not behind NAT")
        _call(self.router.command(["conntrack", "--flush"]))

    def ip(self, *commands: str) -> None:
        _call(["ip", "-netns", self.name, "-batch", "-"], "\n".join(commands) + "\n")

    def sysctl(self, name: str, value: object) -> None:
        """Change one of this namespace's settings under /proc/sys/net, if the kernel has it."""
        with self.entered():
            if (path := Path("/proc/sys/net", name)).exists():
                path.write_text(str(value))

    def nft(self, table: str, kind: str, hook: str, rule: str) -> None:
        chain = f"chain {hook} {{ type {kind} hook {hook} priority 0; {rule}; }}"
        _call(self.command(["nft", "-f", "-"]), f"table ip {table} {{\n{chain}\n}}\n")

    def _route_through(self, network: Network) -> None:
        if network.router is None:
            # The bridge swallows packets to unknown networks, as the internet would.
            self.ip(f"neigh replace {network.gateway} lladdr {_BRIDGE_MAC} dev eth0")
        self.ip(f"route add default via {network.gateway}")
        self.router = network.router
        if network.shaped_uplink:
            self._tune_sender("eth0", f"default via {network.gateway}", lossy=False)

    def _tune_sender(self, device: str, route: str, lossy: bool) -> None:
        """Prepare TCP for a route that leads over a shaped link."""
        # A loss must hit one packet, and not a segment of many.
        self.ip(f"link set {device} gso_max_size {_SEGMENT}{' gso_max_segs 1' if lossy else ''}")
        # Segments of that size at any round trip: TCP's smaller default swamps a delay line.
        self.sysctl("ipv4/tcp_tso_rtt_log", 31)
        self.ip(f"route replace {route} congctl {self.lab.congestion_control}")

    def _shape(self, device: str, rate: float) -> None:
        # The bucket holds 2 ms of traffic, so an idle link earns next to no head start.
        burst = max(int(rate * 1e6 / 8 * 0.002), _SEGMENT + 2048)
        tbf = f"qdisc add dev {device} root tbf rate {rate}mbit burst {burst} latency 100ms"
        _call(["tc", "-netns", self.name, *tbf.split()])

    def _open_tap(self, device: str) -> int:
        with self.entered():
            tap = os.open("/dev/net/tun", os.O_RDWR)
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _TAP_FLAGS))
        fcntl.ioctl(tap, _TUNSETOFFLOAD, _TAP_OFFLOADS)
        return tap


class Network:
    """A bridge with the subnet 10.N.0.0/16, or 11.N.0.0/16 if it must look public."""

    def __init__(self, lab: Lab, number: int, public: bool) -> None:
        self.prefix = f"{11 if public else 10}.{number}"
        self.bridge = f"net{number}"
        self.gateway = f"{self.prefix}.0.1"
        self.router: Host | None = None
        self.shaped_uplink = False
        self.last_used = 1
        lab.switch.ip(
            f"link add {self.bridge} address {_BRIDGE_MAC} type bridge",
            f"link set {self.bridge} up",
        )

    def next_port(self) -> tuple[str, str]:
        """An unused address, and a name for its port on the bridge."""
        self.last_used += 1
        high, low = divmod(self.last_used, 256)
        return f"{self.prefix}.{high}.{low}", f"{self.bridge}p{self.last_used}"

    def forward(self, public_port: int, host: Host, port: int) -> str:
        """Forward a port of this network's router, and return the public `address:port`."""
        if self.router is None:
            raise LabError("only a network made by Lab.nat() has a router")
        rule = f"iifname eth0 tcp dport {public_port} dnat to {host.address}:{port}"
        self.router.nft("nat", "nat", "prerouting", rule)
        return f"{self.router.address}:{public_port}"


class Lab:
    """Owns the namespaces. `close()` kills what runs in them and removes them.

    Shaped hosts use `congestion_control` within their network, whatever this machine's default.
    If it is `locked`, no socket may choose another, as on a system that has no other.
    """

    def __init__(self, congestion_control: str = "cubic", *, locked: bool = False) -> None:
        if not available():
            raise LabError("network namespaces need Linux, root and iproute2")
        self.congestion_control = f"lock {congestion_control}" if locked else congestion_control
        self.prefix = f"zswarm-{os.getpid()}-{secrets.token_hex(3)}"
        self.processes: list[subprocess.Popen[Any]] = []
        self._hosts = self._networks = 0
        self._cut: set[Host] = set()
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, "janitor", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        try:
            self.switch = self.island()
            self.internet = self.network()
        except BaseException:
            self.close()
            raise

    def island(self) -> Host:
        """A host with loopback only."""
        self._hosts += 1
        name = f"{self.prefix}-{self._hosts}"
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(f"{name}\n".encode())
        return Host(self, name)

    def host(
        self,
        network: Network | None = None,
        *,
        rate: float | None = None,
        delay: float = 0.0,
        loss: float = 0.0,
    ) -> Host:
        """A host on `network`, by default the lab's internet. See `Host.attach` for the rest."""
        host = self.island()
        host.attach(network or self.internet, rate, delay, loss)
        return host

    def network(self, *, public: bool = False) -> Network:
        """A network that is joined to no other.

        A `public` one has addresses outside the reserved ranges, which miniupnpd insists on.
        """
        self._networks += 1
        return Network(self, self._networks, public)

    def nat(
        self,
        kind: NatKind = "drop",
        *,
        rate: float | None = None,
        delay: float = 0.0,
        outside: Network | None = None,
    ) -> Network:
        """A private network behind a router of its own, whose uplink has this rate and delay.

        The uplink leads to `outside`, by default the lab's internet.

            kind      the outer port of a connection    a packet that nobody inside asked for
            drop      its inner port, if that is free   is dropped silently
            reset     the same                          is answered with a TCP reset
            random    a random one, new for each        is dropped silently
        """
        if kind not in get_args(NatKind):
            raise LabError(f"a NAT is one of {get_args(NatKind)}, not {kind!r}")
        network = self.network()
        router = network.router = self.host(outside, rate=rate, delay=delay)
        network.shaped_uplink = rate is not None
        network.last_used = 0  # so that the router gets the gateway's address
        router.attach(network)
        router.sysctl("ipv4/ip_forward", 1)
        ports = " fully-random" if kind == "random" else ""
        router.nft("nat", "nat", "postrouting", f"oifname eth0 masquerade{ports}")
        # Conntrack keeps an entry only for a packet that passes the input hook. Such an entry would
        # occupy the outer port, and the host's own connection to that sender would get another.
        unsolicited = "iifname eth0 ct state { new, invalid }"
        if kind == "reset":
            router.nft("firewall", "filter", "input", f"{unsolicited} reject with tcp reset")
        router.nft("firewall", "filter", "input", f"{unsolicited} drop")
        # Linux would take up a forgotten connection again from any of its packets. With that off
        # they are invalid, and must not leave with their private source address.
        router.sysctl("netfilter/nf_conntrack_tcp_loose", 0)
        router.nft("firewall", "filter", "forward", "ct state invalid drop")
        return network

    def cut(self, source: Host, target: Host, *, one_way: bool = False) -> None:
        """Silently drop packets from `source` to `target`, and those back unless `one_way`."""
        if source.router is not None:  # the target would see only the router's address
            self._drop(source, "postrouting", f"ip daddr {{ {', '.join(target.addresses)} }}")
        else:
            self._drop(target, "prerouting", f"ip saddr {{ {', '.join(source.addresses)} }}")
        if not one_way:
            self.cut(target, source, one_way=True)

    def isolate(self, host: Host) -> None:
        """Silently drop all packets between this host and others."""
        self._drop(host, "prerouting", "iifname != lo")
        self._drop(host, "postrouting", "oifname != lo")

    def heal(self) -> None:
        """Undo every `cut` and `isolate`."""
        while self._cut:
            _call(self._cut.pop().command(["nft", "delete", "table", "ip", "cuts"]))

    def close(self) -> None:
        if self._janitor.returncode is None:
            # An empty line ends the list even while a forked child holds the pipe open.
            self._janitor.communicate(b"\n")
        for process in self.processes:
            process.kill()
            process.wait()

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drop(self, host: Host, hook: str, match: str) -> None:
        host.nft("cuts", "filter", hook, f"{match} drop")
        self._cut.add(host)
