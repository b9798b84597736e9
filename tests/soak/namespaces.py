"""Nodes as network namespaces on one bridge, each with a tmpfs of its own at the same path.

The caller must be root in a network namespace of its own: see `unshare --map-root-user --net`.
"""

import contextlib
import os
import subprocess

from helpers import run


class Node:
    def __init__(self, number, local, stack):
        self._local = local
        hold = ["unshare", "--net", "--mount", "sh", "-c", "echo; read _"]
        self._holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(self._holder).stdout.readline()
        self.pid = self._holder.pid
        run(*f"ip link add port{number} type veth peer name wire netns {self.pid}".split())
        run(*f"ip link set port{number} master switch up".split())
        self._shell(
            f"ip address add 192.0.2.{1 + number}/24 dev wire && ip link set wire up"
            f" && ip link set lo up && mount -t tmpfs none {local}"
        )

    def _shell(self, command):
        return run("nsenter", "--target", self.pid, "--net", "--mount", "sh", "-c", command).stdout

    def wipe(self):
        self._shell(f"umount {self._local} && mount -t tmpfs none {self._local}")

    def files(self):
        return self._shell(f"find {self._local} -mindepth 1").split()


@contextlib.contextmanager
def cluster(count, local):
    run(*["ip", "link", "add", "switch", "up", "type", "bridge"])
    with contextlib.ExitStack() as stack:
        yield [Node(number, local, stack) for number in range(count)]


def enter(pid):
    """Moves this process, which must have one thread, to the node whose `pid` that is."""
    for kind in "net", "mnt":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            os.setns(namespace)
    os.environ.update(GLOO_SOCKET_IFNAME="wire", SHARDKEEP_SOCKET_IFNAME="wire")
