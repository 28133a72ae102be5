"""Hosts and containers made of Linux namespaces, for the tests and the benchmarks.

No namespace has a name or a mount point. Each lives as long as one process that holds it, and that
process ends when its input closes. So runs cannot collide, and even SIGKILL leaves nothing behind.
The bridges are in a namespace too: the machine's own network neither changes nor can be reached.
"""

import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import unittest
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

DEADLINE = 60
HAS_IPV6 = Path("/proc/net/if_inet6").exists()

_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_CLONE_FS = 0x200
_PR_SET_PDEATHSIG = 1
_SWITCH = 254  # The last part of the bridges' own addresses.


class Unavailable(unittest.SkipTest):
    """This machine cannot make the namespaces. pytest reports it as a skip, with the reason."""


@dataclass(frozen=True)
class Place:
    """Somewhere to run. Places with one `number` have one network, and so the same addresses."""

    holder: int
    number: int
    contained: bool = False

    def address(self, interface=0, version=4):
        """That of eth0, eth1 and so on."""
        if version == 6:
            return f"fd77:{interface + 1}::{self.number}"
        return f"10.77.{interface}.{self.number}"

    def prefix(self):
        """The words that make the command after them run here."""
        options = [f"--{option}={path}" for option, path in self._namespaces().items()]
        return ["nsenter", *options, "env", f"--chdir={os.getcwd()}"]

    def enter(self):
        """Move this process here. Only a child can join a container, so there it forks."""
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
        libc.unshare(_CLONE_FS)  # Threads that share a current directory cannot change mounts.
        with ExitStack() as stack:
            for file in [stack.enter_context(open(path)) for path in self._namespaces().values()]:
                if libc.setns(file.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")
        os.chdir(folder)
        if self.contained:
            go_on_in_a_child()

    def configure(self, *commands):
        """Run `ip` and `tc` commands on this place's network."""
        shell = ["nsenter", f"--target={self.holder}", "--net", "sh", "-ec", "\n".join(commands)]
        done = subprocess.run(
            shell, env={"PATH": _PATH}, capture_output=True, text=True, timeout=DEADLINE
        )
        if done.returncode:
            missing = any(word in done.stderr.lower() for word in ("unknown", "not supported"))
            raise (Unavailable if missing else RuntimeError)(f"{commands}: {done.stderr.strip()}")

    def firewall(self, ports):
        """Let other hosts open TCP connections only to `ports`, such as "22, 20000-20007"."""
        self.filter(f"iifname != lo tcp flags syn / syn,ack tcp dport != {{ {ports} }} reject")

    def filter(self, rule):
        """Apply a rule of nftables to the packets that arrive."""
        if not shutil.which("nft", path=_PATH):
            raise Unavailable("a firewall needs `nft`, of nftables")
        chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
        self.configure(f"nft {shlex.quote(f'table inet firewall {{ {chain}; }}')}")

    def sent(self, interface="eth0"):
        """The bytes that have left by an interface, headers included."""
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()[2:]
        counters = dict(line.strip().split(":") for line in lines)
        return int(counters[interface].split()[8])

    def _namespaces(self):
        kinds = {"net": "net", "uts": "uts"}
        if self.contained:
            kinds |= {"ipc": "ipc", "pid": "pid_for_children", "mount": "mnt"}
        return {option: f"/proc/{self.holder}/ns/{kind}" for option, kind in kinds.items()}


class Cluster:
    """Makes places, and removes them when its block ends. Each one's ethN is on the bridge brN."""

    def __init__(self):
        self._holders, self._bridges = [], 0
        for tool in ("unshare", "nsenter", "ip", "tc"):
            if not shutil.which(tool, path=_PATH):
                raise Unavailable(f"making hosts needs `{tool}`, of util-linux or iproute2")
        self.switch = Place(self._hold(["unshare", "--net", "--uts"], "switch"), _SWITCH)

    def host(self, name=None, *, interfaces=1, rate=None):
        """A network and a host name of its own. `rate` limits each way, in bits a second."""
        number = len(self._holders)
        holder = self._hold(["unshare", "--net", "--uts"], name or f"host{number}")
        return self._plug(Place(holder, number), interfaces, rate)

    def container(self, name=None, *, network=None, mounts=None):
        """Mounts, processes, IPC, a host name and a /dev/shm of 64 MB of its own.

        It has its own network too, as by Docker, or shares that of the place `network`, as by
        Singularity. It sees the machine's files, except that `mounts` maps directories to those
        that appear there instead, or to None for an empty private one.
        """
        number = len(self._holders)
        command = ["unshare", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"]
        if network:
            command = ["nsenter", f"--target={network.holder}", "--net", *command]
        else:
            command.append("--net")
        setup = []
        for target, source in ((mounts or {}) | {"/dev/shm": None}).items():
            what = ["--bind", str(source)] if source else ["-t", "tmpfs", "-o", "size=64m", "tmpfs"]
            setup.append(shlex.join(["mount", "--no-mtab", *what, str(target)]))
        holder = self._hold(command, name or f"container{number}", setup)
        if network:
            return replace(network, holder=holder, contained=True)
        return self._plug(Place(holder, number, contained=True), 1, None)

    def wire(self, one, other, rate):
        """A link of their own between two hosts, which all traffic between them then takes."""
        ends = f"to{other.number} type veth peer name to{one.number} netns {other.holder}"
        bucket = f"root tbf rate {rate:.0f}bit burst 72k latency 50ms"
        one.configure(f"ip link add {ends}")
        for near, far in ((one, other), (other, one)):
            near.configure(f"ip link set to{far.number} up")
        for near, far in ((one, other), (other, one)):
            near.configure(
                f"tc qdisc add dev to{far.number} {bucket}",
                f"ip route add {far.address()} dev to{far.number} src {near.address()}",
            )

    def unplugging(self, place, state="down", interface=0):
        """A function, which any process may call, that sets the switch's port for a place."""
        return partial(self.switch.configure, f"ip link set port{place.number}-{interface} {state}")

    def _hold(self, command, name, setup=()):
        naming = f"printf %s {shlex.quote(name)} > /proc/sys/kernel/hostname"
        script = "\n".join([naming, *setup, "ip link set lo up", "echo ready", "exec cat"])
        holder = subprocess.Popen(
            [*command, "sh", "-ec", script],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # Ctrl-C is for the ranks, which must end first.
        )
        if (said := holder.stdout.readline().strip()) != "ready":
            holder.communicate(timeout=DEADLINE)
            if not any(word in said.lower() for word in ("permi", "denied", "read-only")):
                raise RuntimeError(f"cannot make {name}: {said}")
            raise Unavailable(f"making namespaces needs CAP_SYS_ADMIN and CAP_NET_ADMIN: {said}")
        self._holders.append(holder)
        return holder.pid

    def _plug(self, place, interfaces, rate):
        outside, inside = [], []
        for index in range(self._bridges, interfaces):
            outside += [f"ip link add br{index} type bridge mcast_snooping 0"]
            outside += _bring_up(self.switch, f"br{index}", index)
        self._bridges = max(self._bridges, interfaces)
        for index in range(interfaces):
            port, device = f"port{place.number}-{index}", f"eth{index}"
            outside += [
                f"ip link add {port} type veth peer name {device} netns {place.holder}",
                f"ip link set {port} master br{index} up",
            ]
            inside += _bring_up(place, device, index)
            if rate:
                bucket = f"root tbf rate {rate:.0f}bit burst 256k latency 20ms"
                outside.append(f"tc qdisc add dev {port} {bucket}")
                inside.append(f"tc qdisc add dev {device} {bucket}")
        self.switch.configure(*outside)
        place.configure(*inside)
        return place

    def close(self):
        while self._holders:
            self._holders.pop().communicate(timeout=DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _bring_up(place, device, index):
    commands = [f"ip address add {place.address(index)}/24 dev {device}"]
    if HAS_IPV6:
        # Otherwise IPv6 waits a second or two to see whether an address is taken.
        commands.append(f"echo 0 > /proc/sys/net/ipv6/conf/{device}/accept_dad")
        commands.append(f"ip address add {place.address(index, 6)}/64 dev {device} nodad")
    return [*commands, f"ip link set {device} up"]


def go_on_in_a_child():
    """Returns in a child, for which the caller stands in: each ends when the other does."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def meeting_point(places):
    """The address at which all of these places reach the first."""
    return places[0].address() if len({place.number for place in places}) > 1 else "127.0.0.1"
