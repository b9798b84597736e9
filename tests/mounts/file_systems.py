"""Real FUSE mounts, whose daemons are children of the tests and end with them."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from helpers import children_of, run

TIMEOUT_S = 60
PACKAGES = {
    "glusterd": "glusterfs-server",
    "gluster": "glusterfs-server",
    "glusterfs": "glusterfs-client",
    "rclone": "rclone",
    "fusermount3": "fuse3",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
# GlusterFS takes any loopback address for a brick but 127.0.0.1.
HOST = "127.0.0.2"


def require(*programs):
    if not os.path.exists("/dev/fuse"):
        pytest.skip("the kernel offers no /dev/fuse")
    needed = [*programs, "mount", "setpriv"]
    if missing := sorted({PACKAGES[name] for name in needed if shutil.which(name) is None}):
        command = f"apt-get install --no-install-recommends {' '.join(missing)}"
        pytest.fail(f"Programs are missing. On Debian: {command}", pytrace=False)
    if os.geteuid() != 0:
        pytest.fail("These tests mount file systems, which needs root", pytrace=False)


def is_mounted(point):
    """Looks in mountinfo, and does not ask the file system, whose daemon may be gone."""
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    return str(point).replace(" ", r"\040") in [line.split()[4] for line in lines]


@contextlib.contextmanager
def daemon(command, log, is_ready, signal="TERM", **options):
    """Runs a daemon, which gets `signal` if the tests are killed. On TERM, a client unmounts."""
    command = ["setpriv", "--pdeathsig", signal, *map(str, command)]
    with (
        log.open("a") as out,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, **options
        ) as process,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not is_ready(process):
                alive = process.poll() is None and time.monotonic() < deadline
                assert alive, f"{' '.join(command)}\n{log.read_text()}"
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def mounted(point, command, **options):
    point.mkdir(parents=True, exist_ok=True)
    try:
        with daemon(
            command, Path(f"{point}.log"), lambda _: is_mounted(point), **options
        ) as client:
            yield client
    finally:
        if is_mounted(point):
            run("umount", "--lazy", "--no-canonicalize", point)


@contextlib.contextmanager
def gluster(folder):
    """Gives two client mounts of a volume of two bricks, with default options.

    The server's network has only loopback. Its state is in `folder`, and its bricks' processes
    end with it, since it is the first process of their namespace.
    """
    require("glusterd", "gluster", "glusterfs", "ip", "nsenter", "unshare")
    script = f"""
        mkdir state logs
        mount --bind state /var/lib/glusterd
        mount --bind logs /var/log/glusterfs
        mount -t tmpfs run /run
        ip link set lo up
        exec glusterd --no-daemon --xlator-option management.transport.socket.bind-address={HOST}
    """
    apart = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]

    def volume(*words, **options):
        program = ["nsenter", "--all", "--target", first, "gluster", "--mode=script"]
        return run(*program, "volume", *words, timeout=TIMEOUT_S, **options)

    def answers(process):
        nonlocal first
        first = next(iter(children_of(process.pid)), None)
        has_begun = first and Path(f"/proc/{first}/comm").read_text() == "glusterd\n"
        return has_begun and volume("list", status=None).returncode == 0

    first = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            daemon([*apart, "sh", "-ec", script], folder / "log", answers, "KILL", cwd=folder)
        )
        inside = ["nsenter", "--net", "--target", first]
        volume("create", "shared", *(f"{HOST}:{folder}/brick-{i}" for i in (0, 1)), "force")
        volume("start", "shared")
        points = [folder / "first", folder / "second"]
        for point in points:
            client = ["glusterfs", "--no-daemon", "--log-file=-", f"--volfile-server={HOST}"]
            stack.enter_context(mounted(point, [*inside, *client, "--volfile-id=shared", point]))
            os.listdir(point)
        yield points


def rclone(server, remote, point, *options):
    """Mounts `remote`, a bucket or a folder of one. Its configuration calls the server `store`."""
    require("rclone", "fusermount3")
    settings = {
        "PATH": os.environ["PATH"],
        "HOME": f"{point}.home",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_CONFIG_STORE_TYPE": "s3",
        "RCLONE_CONFIG_STORE_PROVIDER": "Minio",
        "RCLONE_CONFIG_STORE_ENDPOINT": server.endpoint,
        "RCLONE_CONFIG_STORE_REGION": server.region,
        "RCLONE_CONFIG_STORE_ACCESS_KEY_ID": server.access_key,
        "RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY": server.secret_key,
    }
    return mounted(point, ["rclone", "mount", f"store:{remote}", point, *options], env=settings)
