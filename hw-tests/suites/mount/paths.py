"""A node with two TCP ports and an RDMA port."""

from rig.context import expect, expect_in
from rig.guest_node import PORT, GuestNode
from rig.rdma import SOFT_WARNINGS, rdma_address
from suites.mount.client import STEADY, Client

SECOND = "198.51.100.1"


def run(client: Client) -> None:
    guest = client.guest
    client.rig.expected_warnings += SOFT_WARNINGS
    rdma = rdma_address(guest)
    guest.sh(f"""
        ip link add second up type dummy; ip address add {SECOND}/32 dev second
        mkdir /run/small; printf small >/run/small/file
    """)
    node = GuestNode(client.rig, {"small": "/run/small"}, rdma=rdma)
    node.add_tcp_address(SECOND)
    with node:
        check_paths(client, rdma)


def check_paths(client: Client, rdma: str) -> None:
    guest, small = client.guest, f"127.0.0.1/small /mnt/a --tend no {STEADY}"

    def expect_transports(*wanted: str) -> None:
        expect(client.connections("transport"), list(wanted), "the transports")
        expect(client.read("/mnt/a"), "small", "the file")

    with client.check("it connects every path, any one serves, and a repeat restores the rest"):
        client.mount(small)
        expect_transports("rdma", "tcp", "tcp")
        policy = guest.sh("cat /sys/class/nvme-subsystem/*/iopolicy").strip()
        expect(policy, "numa" if guest.kernel == "6.1" else "queue-depth", "the policy")
        for lost, left in [("rdma", ["tcp", "tcp"]), ("tcp", ["rdma"])]:
            guest.sh(f"""
                for it in /sys/class/nvme/*; do
                  if [[ $(<$it/transport) == {lost} ]]; then echo 1 >$it/delete_controller; fi
                done
            """)
            expect_transports(*left)
            client.mount(small)
            expect_transports("rdma", "tcp", "tcp")
        expect(client.readahead("/mnt/a"), 4096, "readahead")
        client.umount("/mnt/a")

    with client.check("--paths chooses, and discovery works over RDMA"):
        client.mount(f"{small} --paths tcp")
        expect_transports("tcp", "tcp")
        policy = guest.sh("cat /sys/class/nvme-subsystem/*/iopolicy").strip()
        expect(policy, "round-robin" if guest.kernel == "6.1" else "queue-depth", "the policy")
        client.umount("/mnt/a")
        client.mount(f"rdma://{rdma}/small /mnt/a --paths given")
        expect_transports("rdma")
        client.umount("/mnt/a")

    with client.check("a path that does not answer is left out, with a warning"):
        guest.sh("ip link delete second")
        log = guest.sh(f"{client.forebay} mount {small} 2>&1")
        expect_in(f"going without the path {SECOND}", log)
        expect_transports("rdma", "tcp")
        client.umount("/mnt/a")

    with client.check("the tender brings back a path over RDMA, and one that was missing"):
        client.mount(small.replace("--tend no", ""))
        guest.sh(f"""
            for it in /sys/class/nvme/*; do
              if [[ $(<$it/transport) == rdma ]]; then echo 1 >$it/delete_controller; fi
            done
            ip link add second up type dummy; ip address add {SECOND}/32 dev second
        """)
        client.wait_for_connections(3)
        expect_transports("rdma", "tcp", "tcp")
        client.umount("/mnt/a")

    with client.check("without the kernel's multipath it uses one path, and its own disk"):
        client.rig.expected_warnings += ["shared namespace"]
        guest.sh("""
            modprobe -r -a nvme-tcp nvme-rdma nvme-fabrics nvme-core
            modprobe nvme-core multipath=N; modprobe nvme-tcp
        """)
        version = client.mount(f"{small} --dry-run").split()[0].replace("@", ":")
        guest.sh(f"nvme connect -t tcp -a 127.0.0.1 -s {PORT} -n nqn.2026-12.dev.forebay:{version}")
        by_hand = guest.sh("ls /sys/class/nvme").strip()
        expect_in("nvme_core.multipath is off", guest.sh(f"{client.forebay} mount {small} 2>&1"))
        client.mount(f"{small} --paths tcp")
        guest.sh(f"nvme disconnect --device {by_hand}")
        expect_transports("rdma")
        client.umount("/mnt/a")
