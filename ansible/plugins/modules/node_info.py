"""Everything that the playbooks need to know about a host, in one round trip."""

from __future__ import annotations

import glob
import ipaddress
import json
import os
import socket
import ssl
import tomllib
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: node_info
short_description: Describe a host and its Weirline node
description:
  - Changes nothing, and returns no secret.
author: The Weirline authors
options:
  resolve: {description: "Names, addresses or networks to give as networks.", type: list, elements: str, default: []}
  commands: {description: Programs to look for., type: list, elements: str, default: []}
  host: {description: "The node's own address, to see which certificate it serves.", type: str}
  formats: {description: Whether to ask the binaries for their format versions., type: bool, default: false}
  knock: {description: "TCP ports to try, each a C(host) and a C(port).", type: list, elements: dict, default: []}
  port: {description: Its HTTPS port., type: int, default: 7680}
"""

EXAMPLES = """
- name: Look at the host
  weirline.appliance.node_info:
  register: node
"""

RETURN = """
systemd: {description: Whether systemd runs the host., type: bool, returned: success}
container: {description: Whether the host shares another's kernel., type: bool, returned: success}
cpus: {description: The number of CPUs., type: int, returned: success}
cores: {description: "The node's number of cores, by its settings or else by the CPUs.", type: int, returned: success}
unreached: {description: Those of O(knock) that neither accept nor refuse., type: list, returned: success}
missing_commands: {description: Those of O(commands) that are not installed., type: list, returned: success}
networks: {description: What O(resolve) stands for., type: list, returned: success}
running: {description: Whether the node has started and has not stopped., type: bool, returned: success}
outdated: {description: Whether its binary or settings have changed since it started., type: bool, returned: success}
installed_formats: {description: "The binary's oldest and newest format version.", type: dict, returned: if O(formats)}
running_formats: {description: "Those of the node's process, if it has one.", type: dict, returned: if O(formats)}
has_credentials: {description: Whether the host has been given an authority., type: bool, returned: success}
used_data_dirs: {description: "The data directories, if a node has run in them.", type: list, returned: success}
serves_certificate: {description: Whether the node serves the installed one., type: bool, returned: if O(host) is given}
"""

SETTINGS = Path("/etc/weirline/weirline.toml")
BINARY = "/usr/bin/weirline"
READ_AT_START = [
    BINARY,
    str(SETTINGS),
    "/etc/weirline/admin.token",
    "/etc/systemd/system/weirline.service.d/*.conf",
]
# systemd makes it at each start of the node, and removes it at each stop.
RUNTIME_DIRECTORY = Path("/run/weirline")


def is_outdated() -> bool:
    """Goes by the files, not by what one run has changed, so that a run that broke off is completed by the next."""
    try:
        started = RUNTIME_DIRECTORY.stat().st_ctime_ns
    except FileNotFoundError:
        return False
    return any(os.stat(path).st_ctime_ns > started for pattern in READ_AT_START for path in glob.glob(pattern))


def formats_of(module: AnsibleModule, binary: str) -> dict[str, int] | None:
    """Runs it as the node's user, through a descriptor, because an upgrade has deleted a running node's file."""
    try:
        descriptor = os.open(binary, os.O_RDONLY)
    except FileNotFoundError:
        return None
    command = ["runuser", "-u", "weirline", "--", f"/proc/self/fd/{descriptor}", "format-versions"]
    status, printed, complaint = module.run_command(command, pass_fds=[descriptor])
    os.close(descriptor)
    # A build of format 1 does not have the command.
    if "unrecognized subcommand" in complaint:
        return {"oldest": 1, "newest": 1}
    if status != 0:
        module.fail_json(msg=f"{binary} does not tell its format versions: {complaint}")
    versions: dict[str, int] = json.loads(printed)
    return versions


def running_formats(module: AnsibleModule) -> dict[str, int] | None:
    process = module.run_command(["systemctl", "show", "weirline", "--value", "--property", "MainPID"])[1].strip()
    binary = f"/proc/{process}/exe"
    try:
        # Just after a start the process is still systemd's.
        is_node = os.readlink(binary).startswith(BINARY)
    except FileNotFoundError:
        return None
    return formats_of(module, binary) if is_node else None


def node_settings(module: AnsibleModule) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(SETTINGS.read_text(encoding="utf-8-sig")).get("node", {}))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        module.fail_json(msg=f"cannot tell where the node's data is, because {SETTINGS} is not TOML: {error}")
        raise


def cores(node: dict[str, Any]) -> int:
    named = node.get("cores") or os.cpu_count() or 1
    return len(named) if isinstance(named, list) else int(named)


def used_data_dirs(node: dict[str, Any]) -> list[str]:
    named = node.get("data_dir", [])
    directories = [named] if isinstance(named, str) else named
    used = any(Path(first, name).exists() for first in directories[:1] for name in ("identity", "metadata"))
    return directories if used else []


def networks_of(module: AnsibleModule, name: str) -> list[str]:
    try:
        return [str(ipaddress.ip_network(name, strict=False))]
    except ValueError:
        pass
    try:
        return [str(ipaddress.ip_network(found[4][0])) for found in socket.getaddrinfo(name, None)]
    except (OSError, ValueError) as error:
        module.fail_json(msg=f"this host cannot resolve {name}: {error}; set weirline_address to an IP address")
        raise


def serves_certificate(host: str, port: int) -> bool:
    try:
        served = ssl.get_server_certificate((host, port), timeout=10)
    except OSError:
        return False
    return "".join(served.split()) in "".join(Path("/etc/weirline/node.pem").read_text(encoding="utf-8").split())


def is_reached(host: str, port: int) -> bool:
    """A refusal will do: it comes from the host itself, where nothing listens yet."""
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "resolve": {"type": "list", "elements": "str", "default": []},
            "commands": {"type": "list", "elements": "str", "default": []},
            "formats": {"type": "bool", "default": False},
            "host": {"type": "str"},
            "knock": {"type": "list", "elements": "dict", "default": []},
            "port": {"type": "int", "default": 7680},
        },
        supports_check_mode=True,
    )
    systemd = Path("/run/systemd/system").is_dir()
    host, formats, node = module.params["host"], module.params["formats"], node_settings(module)
    module.exit_json(
        changed=False,
        systemd=systemd,
        container=systemd and module.run_command(["systemd-detect-virt", "--container"])[0] == 0,
        cpus=os.cpu_count(),
        cores=cores(node),
        unreached=[f"{it['host']} port {it['port']}" for it in module.params["knock"] if not is_reached(**it)],
        missing_commands=[name for name in module.params["commands"] if not module.get_bin_path(name)],
        networks=sorted({network for name in module.params["resolve"] for network in networks_of(module, name)}),
        running=systemd and module.run_command(["systemctl", "is-active", "weirline"])[0] == 0,
        outdated=is_outdated(),
        installed_formats=formats_of(module, BINARY) if formats else None,
        running_formats=running_formats(module) if formats else None,
        has_credentials=Path("/etc/weirline/ca.pem").exists(),
        used_data_dirs=used_data_dirs(node),
        serves_certificate=host and serves_certificate(host, module.params["port"]),
    )


if __name__ == "__main__":
    main()
