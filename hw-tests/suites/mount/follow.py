"""`--follow` moves a path to each new version, and jobs keep the version that they are in."""

import re
import signal

from harness.process import wait_until
from rig.context import expect, expect_in
from suites.mount.client import Client

PACE = "--follow --interval 1s --linger 1s"


def run(client: Client) -> None:
    guest = client.guest

    def follow() -> str:
        """Returns the ID of the process that follows."""
        log = guest.sh(f"cd /mnt; {client.forebay} mount {client.live} data {PACE} 2>&1")
        return str(re.findall(r"process (\d+) follows", log)[0])

    def publish(text: str) -> None:
        client.publish(text)
        wait_until("the link to move", lambda: client.version in guest.sh("readlink /mnt/data"))
        expect(client.read("/mnt/data"), text, "the file")

    def wait_for_end(process: str) -> None:
        wait_until("the follower's end", lambda: not guest.succeeds(f"test -e /proc/{process}"))

    with client.check("a followed path moves, also after a restart, and jobs keep their version"):
        guest.sh("mkdir -p /mnt/data")
        first, old_text = follow(), client.text
        follower = follow()
        wait_for_end(first)
        expect(client.read("/mnt/data"), old_text, "the file")
        expect_in("follows a dataset", client.refused(f"mount {client.live} /mnt/data"))
        inside = client.job("cd /mnt/data")
        reader = client.job("(while [[ -s /mnt/data/file ]]; do :; done; kill $$) 9>&- & :")
        publish("third")
        guest.sh(f"kill -0 {reader}; kill $(</proc/{reader}/task/{reader}/children) {reader}")

        contained = client.job("true", "unshare --mount")
        kept = guest.sh("realpath /mnt/data").strip()
        client.node.stop(signal.SIGTERM)
        client.node.start()
        publish("fourth")
        wait_until("the idle version to go", lambda: kept not in client.mounts())
        expect_in("busy", client.refused("umount /mnt/data"))
        expect(client.read(f"/proc/{inside}/cwd"), old_text, "the job's file")
        expect(client.read(f"/proc/{contained}/root{kept}"), "third", "the container's file")

        client.end(inside)
        client.end(contained)
        versions = "ls /mnt/.data.versions"
        wait_until("old versions to go", lambda: guest.sh(versions).split() == [client.version])
        wait_until("their connections to end", lambda: client.connections("state") == ["live"])
        client.umount("/mnt/data")
        wait_for_end(follower)
        guest.sh("test ! -L /mnt/data; test ! -e /mnt/.data.versions")

    with client.check("--follow replaces nothing but an empty, unused directory"):
        guest.sh("mkdir -p /mnt/full/of /mnt/used")
        job = client.job("mount -t tmpfs none /mnt/used", "unshare --mount")
        for name, why in [("full", "not empty"), ("used", "is a mount point")]:
            expect_in(why, client.refused(f"mount {client.live} /mnt/{name} --follow"))
        client.end(job)

    with client.check("a follower in the foreground ends at SIGTERM, and leaves the mount"):
        guest.sh(f"""
            mkfifo /run/version
            {client.forebay} mount {client.live} /mnt/data --follow --foreground >/run/version &
            read -r </run/version; kill $!; wait $!
        """)
        expect(client.read("/mnt/data"), client.text, "the file")
        client.umount("/mnt/data")
