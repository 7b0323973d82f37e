"""What the guest's kernel says of its NVMe controllers and its mounts.

Sysfs and procfs are read with builtins only, as programs are slow to start under emulation.
"""

from rig.guest import Guest


def controllers(guest: Guest, attribute: str) -> list[str]:
    """This attribute of each controller, sorted. One that ends meanwhile is left out."""
    values = guest.sh(f"""
        for it in /sys/class/nvme/*/{attribute}; do
          if read -r value <$it; then echo "$value"; fi
        done
    """)
    return sorted(values.splitlines())


def mounts(guest: Guest, directory: str) -> list[str]:
    """The mount points below a directory."""
    points = guest.sh("while read -r _ _ _ _ it _; do echo $it; done </proc/self/mountinfo")
    return [it for it in points.splitlines() if it.startswith(f"{directory}/")]


def authentications(guest: Guest) -> int:
    """How often a node has proved its key. Fails if none has."""
    return int(guest.sh("dmesg | grep -c 'qid 0: controller authenticated'"))
