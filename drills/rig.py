"""A Ray cluster of several nodes on one machine.

Each node has a network namespace and a disk (/mnt) of its own. A bridge joins them, inside a namespace that has no
route out. Token authentication is on, and Ray's look-up of the cloud provider is off.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

BRIDGE, HEAD = "10.77.0.1", "10.77.0.10"
BIN = Path(sys.executable).parent


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


def wait_until(condition: Callable[[], object], seconds: float = 240, pause: float = 0.002):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def isolate() -> None:
    """Start this program again in a network namespace of its own. Whatever it starts ends with it."""
    if not os.environ.get("DRILL_ISOLATED"):
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [
            *namespaces,
            "sh",
            "-c",
            '"$@"; exit $?',
            "sh",
            sys.executable,
            *sys.orig_argv[1:],
        ]  # sh reaps orphans
        os.execvpe(command[0], command, os.environ | {"DRILL_ISOLATED": "1", "PYTHONUNBUFFERED": "1"})
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    shell("ip link set lo up")


class Node:
    def __init__(self, number: int, cpus: int, variables: dict[str, str]) -> None:
        self.address, self.link = f"10.77.0.{10 + number}", f"node{number}"
        self.variables = variables | {"RAY_TMPDIR": "/mnt", "RAYTRAIN_CACHE": "/mnt/cache"}
        # As on stock Ubuntu, the host's name resolves to an address that no other node can reach.
        hosts = "printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' $(hostname) > /mnt/hosts"
        own_disk = f"mount -t tmpfs none /mnt && {hosts} && mount --bind /mnt/hosts /etc/hosts"
        holding = ["unshare", "--net", "--mount", "sh", "-c", f"{own_disk} && echo ready && exec sleep infinity"]
        self.holder = subprocess.Popen(holding, stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.namespace = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        shell(f"ip link add {self.link} type veth peer name eth0 netns {self.holder.pid}")
        shell(f"ip link set {self.link} master rig up")
        self.run("sh", "-c", f"ip link set lo up && ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")
        role = ["--head", "--port=6379"] if number == 0 else [f"--address={HEAD}:6379"]
        sizes = [f"--num-cpus={cpus}", f"--object-store-memory={300 << 20}"]
        self.run(BIN / "ray", "start", *role, *sizes, f"--node-ip-address={self.address}", "--disable-usage-stats")

    def start(self, *command: object, folder: object = None, **options) -> subprocess.Popen:
        entering = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", f"--wd={folder or os.getcwd()}"]
        return subprocess.Popen([*entering, *map(str, command)], env=self.variables, text=True, **options)

    def run(self, *command: object, folder: object = None, check: bool = True) -> str:
        with tempfile.TemporaryFile("w+") as output:  # daemons would hold a pipe open
            status = self.start(*command, folder=folder, stdout=output, stderr=output).wait()
            output.seek(0)
            printed = output.read()
        assert status == 0 or not check, printed
        return printed

    def processes(self) -> list[psutil.Process]:
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self.namespace:
                    members.append(process)
        return members

    def kill(self, silently: bool = False) -> None:
        """Silently, its peers are not even told that their connections are closed."""
        if silently:
            shell(f"ip link set {self.link} down")
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.holder.wait()
        subprocess.run(["ip", "link", "delete", self.link], capture_output=True)


def ray_environment(folder: Path) -> dict[str, str]:
    """With token authentication, and without the look-up of the cloud provider."""
    (folder / "home").mkdir()
    (folder / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    security = {"HOME": str(folder / "home"), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    return inherited | security | {"MLFLOW_DISABLE_TELEMETRY": "true", "PATH": f"{BIN}:{os.environ['PATH']}"}


class Rig:
    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.variables = ray_environment(folder) | variables
        self.nodes: list[Node] = []
        self._added = 0

    def add(self, cpus: int) -> Node:
        self.nodes.append(Node(self._added, cpus, self.variables))
        self._added += 1
        return self.nodes[-1]

    def remove(self, node: Node, silently: bool = False) -> None:
        self.nodes.remove(node)
        node.kill(silently)

    def node_with_a_worker(self) -> Node | None:
        return next((node for node in self.nodes[1:] if train_workers(node.processes())), None)


def train_workers(processes) -> list[psutil.Process]:
    workers = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                workers.append(process)
    return workers


@contextlib.contextmanager
def cluster(folder: Path, cpus: list[int], variables: dict[str, str] | None = None) -> Iterator[Rig]:
    """A node for each entry of `cpus`, the first being the head."""
    shell(f"ip link add rig type bridge && ip addr add {BRIDGE}/24 dev rig && ip link set rig up")
    rig = Rig(folder, variables or {})
    try:
        for count in cpus:
            rig.add(count)
        yield rig
    finally:
        for node in rig.nodes:
            node.kill()
        shell("ip link delete rig")
