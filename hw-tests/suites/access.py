"""Linux connects with the right key and no other, over TCP and RDMA, and mounts through WireGuard.

Forebay's host also proves itself to the kernel's target, so each side meets a second author.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.node import Node, Settings
from harness.process import run as run_on_host
from harness.process import wait_until
from rig.context import Rig, expect, expect_in, require
from rig.disk import Disk, address
from rig.fixtures import EXPECTED
from rig.guest import HOST
from rig.guest_node import PORT, GuestNode
from rig.kernel_log import RECONNECTING, SCAN_CUT_SHORT
from rig.kernel_state import authentications
from rig.rdma import SOFT_WARNINGS, rdma_address
from rig.tree import EXTENT, MIB

KERNEL = "6.12"
SIZES = f"{EXPECTED}/sizes"
LARGE = EXTENT + 1
NVMET = "/sys/kernel/config/nvmet"
DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
# Each with a host ID of its own, as Linux demands.
IDS = {name: f"00000000-0000-4000-8000-00000000000{n}" for n, name in enumerate("abc", 1)}
HASHES_AND_GROUPS = [
    ("sha256", "null"),
    ("sha384", "ffdhe3072"),
    ("sha512", "ffdhe4096"),
    ("sha256", "ffdhe6144"),
    ("sha512", "ffdhe8192"),
]
# The node's addresses outside the tunnel and inside it.
OUTSIDE, INSIDE = "198.51.100.1", "10.77.0.1"
REFUSALS = [
    r"qid 0: (no key|authentication (setup )?failed)",
    r"qid 0: controller authentication failed",
    r"Connect for subsystem .* is not allowed",
    r"failed to connect (queue|socket)",
]


def nqn(host: str) -> str:
    return f"nqn.2026-12.org.example:{host}"


def as_host(host: str, key: str = "", node_key: str = "") -> str:
    options = f"--hostnqn {nqn(host)} --hostid {IDS[host]}"
    options += f" --dhchap-secret {key}" if key else ""
    return options + (f" --dhchap-ctrl-secret {node_key}" if node_key else "")


def run(rig: Rig) -> None:
    if rig.guest.kernel != KERNEL:
        print(f"SKIPPED: access, as Debian builds Linux {rig.guest.kernel} without authentication.")
        return
    rig.expected_warnings += REFUSALS + SOFT_WARNINGS + SCAN_CUT_SHORT
    rig.guest.sh("modprobe -a hmac sha256 sha512")
    with keyed_node(rig, "discovery = true") as (node, keys):
        check_keys(rig, node, keys)
        check_discovery(rig, node, keys)
        check_a_new_key(rig, node, keys)
    check_hashes_and_groups(rig)
    check_reference_target(rig)
    check_tunnel_and_rdma(rig)


@contextmanager
def keyed_node(rig: Rig, auth: str) -> Iterator[tuple[Node, Path]]:
    """On the host. Its dataset is for `a`, which has keys, and for `b`, which has none."""
    home, forebay = Path(tempfile.mkdtemp(dir=rig.fixtures.home)), rig.fixtures.forebay
    run_on_host([forebay, "key", home / "a"])
    (home / "node").write_text(run_on_host(["nvme", "gen-dhchap-key", "--key-length", "48"]))
    tables = f"""
        hosts = ["a", "{nqn("b")}"]
        [auth]
        {auth}
        [host.a]
        nqn = "{nqn("a")}"
        key_file = "../a"
        node_key_file = "../node"
    """
    datasets = {"sizes": {"source": str(rig.fixtures.tree / "sizes")}}
    node = Node(forebay, home / "run", Settings(160 * MIB, 0, 0, 0, datasets, tail=tables))
    subsystem = node.dataset("sizes")["nqn"]
    try:
        yield node, home
    finally:
        rig.guest.sh(f"umount /mnt/sizes || true; nvme disconnect --nqn {subsystem}")
        expect(node.stop(), 0, "exit status")


def read_keys(keys: Path) -> list[str]:
    return [(keys / name).read_text().strip() for name in ["a", "node"]]


def check_keys(rig: Rig, node: Node, keys: Path) -> None:
    guest, (key, node_key) = rig.guest, read_keys(keys)
    for who, options in [
        ("the right key", as_host("a", key)),
        ("both keys, and digests", as_host("a", key, node_key) + " --hdr-digest --data-digest"),
        ("a listed host that needs no key", as_host("b")),
    ]:
        with rig.check(f"{who}: it connects and reads"):
            disk = Disk(guest, node, "sizes", options)
            guest.sh(f"cmp {SIZES}/4097 {disk.mount()}/4097")
            expect([it["authenticated"] for it in node.status()["hosts"]], [key in options], "key")
            disk.disconnect()
            wait_until("the host to go", lambda: not node.status()["hosts"])
    expect_in("qid 0: controller authenticated", guest.sh("dmesg"))

    wrong = run_on_host([node.binary, "key"]).strip()
    connect = f"nvme connect {address(node)} --nqn {node.dataset('sizes')['nqn']}"
    for who, options, kernel_says, node_says in [
        ("a wrong key", as_host("a", wrong), "failed, error -129", "its key is not the one"),
        ("no key", as_host("a"), "qid 0: no key", None),
        ("a wrong node key", as_host("a", key, wrong), "controller authentication failed", None),
        ("an unlisted host", as_host("c"), "is not allowed", "not among the hosts of sizes"),
    ]:
        with rig.check(f"{who}: it does not connect"):
            guest.refused(f"{connect} {options}")
            expect_in(kernel_says, guest.sh("dmesg | tail -n 8"))
            if node_says:
                expect_in(node_says, node.server.log())
            expect(node.status()["hosts"], [], "hosts")


def check_discovery(rig: Rig, node: Node, keys: Path) -> None:
    guest, (key, node_key) = rig.guest, read_keys(keys)
    with rig.check("discovery shows a dataset only to its hosts, and asks for their keys"):
        expect_in("forebay:sizes", guest.sh(f"nvme discover {address(node)} {as_host('b')}"))
        listed = guest.sh(f"nvme discover {address(node)} {as_host('c')}")
        require("forebay:sizes" not in listed, listed)
        guest.refused(f"nvme discover {address(node)} {as_host('a')}")
        # nvme-cli 2.3 gives a discovery controller no key, so this asks the kernel itself.
        options = f"transport=tcp,traddr={HOST},trsvcid={node.port},nqn={DISCOVERY}"
        options += f",hostnqn={nqn('a')},hostid={IDS['a']}"
        options += f",dhchap_secret={key},dhchap_ctrl_secret={node_key}"
        log = guest.sh(f"""
            exec 3<>/dev/nvme-fabrics; echo -n {options} >&3; IFS='=,' read -r _ number _ <&3
            nvme get-log /dev/nvme$number --log-id 0x70 --log-len 2048 --raw-binary | tr -d '\\0'
            nvme disconnect --device nvme$number
        """)
        expect_in("forebay:sizes", log)


def check_a_new_key(rig: Rig, node: Node, keys: Path) -> None:
    guest = rig.guest
    with rig.check("a mounted host takes a new key, and comes back with it after a restart"):
        disk = Disk(guest, node, "sizes", as_host("a", *read_keys(keys)) + " --reconnect-delay 1")
        disk.mount()
        run_on_host([node.binary, "key", "--force", keys / "a"])
        before = authentications(guest)
        controller = f"/sys/class/nvme/{disk.controller.removeprefix('/dev/')}"
        guest.sh(f"echo -n {read_keys(keys)[0]} >{controller}/dhchap_secret")
        wait_until("re-authentication", lambda: authentications(guest) != before)
        guest.sh(f"cmp {SIZES}/{LARGE} {disk.directory}/{LARGE}")
        expect(node.stop(), 0, "exit status")
        node.start()
        guest.sh(f"cmp {SIZES}/4097 {disk.remount()}/4097")
    rig.expected_warnings += RECONNECTING


def check_hashes_and_groups(rig: Rig) -> None:
    for digest, group in HASHES_AND_GROUPS:
        with (
            rig.check(f"both sides prove themselves with {digest} and the group {group}"),
            keyed_node(rig, f'hash = "{digest}"\ndh_group = "{group}"') as (node, keys),
        ):
            options = f"{address(node)} {as_host('a', *read_keys(keys))} --nr-io-queues 1"
            rig.guest.sh(f"nvme connect --nqn {node.dataset('sizes')['nqn']} {options}")
            expect_in(f"with hash hmac({digest}) dhgroup {group}", rig.guest.sh("dmesg"))
            expect([host["io_queues"] for host in node.status()["hosts"]], [1], "queues")


def check_reference_target(rig: Rig) -> None:
    guest, forebay, name = rig.guest, rig.fixtures.forebay, nqn("reference")
    subsystem, port = f"{NVMET}/subsystems/{name}", f"{NVMET}/ports/4422"
    host = f"{NVMET}/hosts/{nqn('a')}"
    guest.sh(f"""
        modprobe -a nvmet nvmet-tcp
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        truncate --size 1M /run/zeros; {forebay} key /run/a.key
        nvme gen-dhchap-key --hmac 3 --nqn {name} >/run/node.key
        mkdir {subsystem} {subsystem}/namespaces/1 {port} {host}
        cd {host}; echo -n $(</run/a.key) >dhchap_key; echo -n $(</run/node.key) >dhchap_ctrl_key
        echo -n ffdhe2048 >dhchap_dhgroup; ln -s {host} {subsystem}/allowed_hosts/
        cd {subsystem}/namespaces/1
        echo 1 >buffered_io; echo -n /run/zeros >device_path; echo 1 >enable
        cd {port}; echo tcp >addr_trtype; echo ipv4 >addr_adrfam
        echo 127.0.0.1 >addr_traddr; echo 4422 >addr_trsvcid; ln -s {subsystem} subsystems/
    """)
    bench = f"{forebay} bench 127.0.0.1:4422 --nqn {name} -d 10ms --host-nqn {nqn('a')}"
    with rig.check("Forebay's host and the kernel's target prove themselves to each other"):
        report = guest.json(f"{bench} --key-file /run/a.key --node-key-file /run/node.key --json")
        require(report["reads"] > 0, str(report))
        expect_in("key", guest.refused(f"{bench} --key-file /run/node.key"))
    rig.expected_warnings.append(r"nvmet")
    guest.sh(f"""
        rm {port}/subsystems/{name} {subsystem}/allowed_hosts/* /run/zeros /run/a.key /run/node.key
        rmdir {port} {subsystem}/namespaces/1 {subsystem} {host}
    """)


def check_tunnel_and_rdma(rig: Rig) -> None:
    """The node is in the guest. Its client is in a network namespace, across a veth pair."""
    guest, forebay = rig.guest, rig.fixtures.forebay
    client = "nsenter --net=/run/netns/client"
    guest.sh(f"""
        modprobe -a wireguard veth; ip netns add client
        ip link add outside up type veth peer outside netns client
        ip address add {OUTSIDE}/24 dev outside
        {client} ip address add 198.51.100.2/24 dev outside; {client} ip link set outside up
        {forebay} wireguard --endpoint {OUTSIDE} --dir /run/wg other
        {forebay} wireguard --endpoint {OUTSIDE} --dir /run/wg gpu1
        wg-quick up /run/wg/node.conf
        {forebay} key /etc/forebay/host.key; {forebay} key /etc/forebay/node.key
    """)
    node = GuestNode(rig, {"sizes": SIZES}, rdma=rdma_address(guest), tcp=INSIDE)
    guest.sh(f"""
        mkdir -p /etc/nvme; test -s /etc/nvme/hostnqn || nvme gen-hostnqn >/etc/nvme/hostnqn
        cat >>{node.config} <<END
        hosts = "gpu1"
        [host.gpu1]
        nqn = "$(</etc/nvme/hostnqn)"
        key_file = "/etc/forebay/host.key"
        node_key_file = "/etc/forebay/node.key"\nEND
    """)
    try:
        with node:
            check_rdma(rig, node)
            check_tunnel(rig, node, client)
    finally:
        guest.sh("""
            wg-quick down /run/wg/node.conf; ip link del outside; ip netns del client
            rm -r /run/wg /etc/forebay/{host,node}.key
        """)


def check_rdma(rig: Rig, node: GuestNode) -> None:
    guest, subsystem = rig.guest, node.nqn("sizes")
    with rig.check("the commands that `serve` prints mount over RDMA, with both keys"):
        guest.sh(node.printed())
        guest.sh(f"cmp {SIZES}/4097 /mnt/sizes/4097")
        expect([host["authenticated"] for host in node.status()["hosts"]], [True], "hosts")
    guest.attempt(f"umount /mnt/sizes; nvme disconnect --nqn {subsystem}")
    with rig.check("over RDMA, cat reads with the key, and a wrong key or host is refused"):
        cat = f"{node.forebay} cat rdma://{node.endpoint('rdma')}/sizes/4097"
        guest.sh(f"{cat} | cmp - {SIZES}/4097")
        expect_in("refused this host", guest.refused(f"{cat} --key-file /etc/forebay/node.key"))
        guest.refused(f"nvme connect {node.address('rdma')} --nqn {subsystem} {as_host('c')}")
        expect_in("not among the hosts", node.log())


def check_tunnel(rig: Rig, node: GuestNode, client: str) -> None:
    guest = rig.guest
    with rig.check("a neighbour cannot reach the tunnel's address from outside the tunnel"):
        guest.sh(f"{client} ip route add {INSIDE} via {OUTSIDE}")
        knock = f"{client} timeout %d bash -c ': </dev/tcp/{INSIDE}/{PORT}'"
        require(not guest.succeeds(knock % 2), "it connected")
        # Only the config's rule stood in its way.
        guest.sh(f"""
            ip rule add from {INSIDE} lookup main; {knock % 60}
            ip rule del from {INSIDE} lookup main
        """)
    guest.sh(f"{client} ip route del {INSIDE}; {client} wg-quick up /run/wg/gpu1.conf")

    with rig.check("a mount reads through WireGuard"):
        keys = "--dhchap-secret $(</etc/forebay/host.key)"
        guest.sh(f"{client} nvme connect {node.address('tcp')} --nqn {node.nqn('sizes')} {keys}")
        find = f"grep -lx {node.nqn('sizes')} /sys/block/nvme+([0-9])n1/device/subsysnqn"
        wait_until("the disk", lambda: guest.succeeds(find))
        guest.sh(f"""
            mkdir -p /mnt/sizes; mount -t erofs -o ro /dev/$({find} | cut -d/ -f4) /mnt/sizes
            cmp {SIZES}/{LARGE} /mnt/sizes/{LARGE}
        """)
        expect([it["peer"].split(":")[0] for it in node.status()["hosts"]], ["10.77.0.3"], "peers")
        carried = int(guest.sh(f"{client} wg show gpu1 transfer").split()[1])
        require(carried > LARGE, f"the tunnel carried {carried} of {LARGE} bytes")
