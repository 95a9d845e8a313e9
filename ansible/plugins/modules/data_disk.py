"""Gives a block device a file system for a node, and never formats one that holds data unless told to."""

from __future__ import annotations

import errno
import os
import stat

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: data_disk
short_description: Format an empty block device for a Weirline node
description:
  - A device that has a file system with this label is left as it is.
  - A device holds data if it has any signature or partition table, or anything but zeros in the parts that are sampled.
author: The Weirline authors
options:
  device: {description: The block device., type: path, required: true}
  label: {description: "The label, which starts with C(weirline).", type: str, required: true}
  file_system: {description: What to make., type: str, choices: [xfs, ext4], default: xfs}
  erase:
    description: Format a device that holds other data. One that is in use, or has a Weirline label, is still refused.
    type: bool
    default: false
"""

EXAMPLES = """
- name: Prepare the first disk
  weirline.appliance.data_disk:
    device: /dev/nvme1n1
    label: weirline0
"""

RETURN = """
source: {description: The path to mount., type: str, returned: success}
file_system: {description: The file system that it has., type: str, returned: success}
"""

SAMPLES = 64
SAMPLE_BYTES = 1 << 20
NOTHING_FOUND = 2


def signatures(module: AnsibleModule, device: str) -> dict[str, str]:
    status, output, errors = module.run_command(["blkid", "--probe", "--output", "export", device])
    if status not in (0, NOTHING_FOUND):
        module.fail_json(msg=f"cannot tell what {device} holds; see `wipefs {device}`. {errors}")
    return dict(line.split("=", 1) for line in output.splitlines() if "=" in line)


def is_blank(device: str) -> bool:
    """Reads evenly spread samples, the first and the last bytes among them."""
    with open(device, "rb") as disk:
        last = max(disk.seek(0, os.SEEK_END) - SAMPLE_BYTES, 0)
        samples = (os.pread(disk.fileno(), SAMPLE_BYTES, last * n // (SAMPLES - 1)) for n in range(SAMPLES))
        return all(sample == bytes(len(sample)) for sample in samples)


def is_in_use(device: str) -> bool:
    """Whether it, or a partition of it, is mounted, is swap, or belongs to RAID or LVM."""
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False


def refusal(device: str, found: dict[str, str], erase: bool) -> str | None:
    if found.get("LABEL", "").startswith("weirline"):
        return f"is a node's disk {found['LABEL']}; list the devices in their first order"
    if is_in_use(device):
        return "is in use; unmount it, or take it out of its RAID or volume group"
    content = found.get("TYPE") or found.get("PTTYPE")
    if not erase and (content or not is_blank(device)):
        return f"holds data ({content or 'of no known kind'}); to destroy that, name it in weirline_disks_erase"
    return None


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "device": {"type": "path", "required": True},
            "label": {"type": "str", "required": True},
            "file_system": {"type": "str", "choices": ["xfs", "ext4"], "default": "xfs"},
            "erase": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    device, label, kind = (module.params[name] for name in ("device", "label", "file_system"))
    if not os.path.exists(device) or not stat.S_ISBLK(os.stat(device).st_mode):
        module.fail_json(msg=f"{device} is not a block device; `lsblk` lists them")
    found = signatures(module, device)
    changed = found.get("LABEL") != label
    if changed:
        if cause := refusal(device, found, module.params["erase"]):
            module.fail_json(msg=f"{device} {cause}")
        if module.check_mode:
            module.exit_json(changed=True, source=device, file_system=kind)
        options = {"xfs": ["-f"], "ext4": ["-F", "-m", "0"]}[kind]
        module.run_command(["wipefs", "--all", device], check_rc=True)
        module.run_command([f"mkfs.{kind}", "-q", *options, "-L", label, device], check_rc=True)
        found = signatures(module, device)
    # The kernel's names can change at a boot. Only udev makes the links that do not.
    source = f"/dev/disk/by-uuid/{found['UUID']}" if os.path.exists("/run/udev/control") else device
    module.exit_json(changed=changed, source=source, file_system=found["TYPE"])


if __name__ == "__main__":
    main()
