"""An RDMA address for a target and a host that run side by side, on soft-RoCE."""

from harness.process import wait_until
from rig.guest import Guest

SOFT_ADDRESS = "192.0.2.1"
SOFT_DEVICE = "rxe0"
# A dummy interface has no speed.
SOFT_WARNINGS = [r"rxe\d-net speed is unknown"]


def rdma_address(guest: Guest) -> str:
    """Loads the host's driver, and returns an address that an RDMA device has."""
    # In this order, users hear of a removal before soft-RoCE waits for them to close the device.
    guest.sh("modprobe -a ib_uverbs rdma_ucm nvme-rdma")
    if not guest.succeeds(f"test -e /sys/class/infiniband/{SOFT_DEVICE}"):
        add_soft_roce(guest, SOFT_DEVICE, SOFT_ADDRESS)
    return SOFT_ADDRESS


def add_soft_roce(guest: Guest, device: str, address: str) -> None:
    """Makes a device on a dummy interface of its own, from which no packet leaves the guest."""
    interface = f"{device}-net"
    guest.sh(f"""
        modprobe -a rdma_rxe dummy
        if [[ ! -e /sys/class/net/{interface} ]]; then
          ip link add {interface} mtu 9000 up type dummy
          ip address add {address}/24 dev {interface}
        fi
        rdma link add {device} type rxe netdev {interface}
    """)
    gids = f"cat /sys/class/infiniband/{device}/ports/1/gids/[0-3]"
    wait_until(f"{device} to have its address", lambda: ":ffff:" in guest.attempt(gids)[1])
