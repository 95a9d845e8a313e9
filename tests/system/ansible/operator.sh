#!/usr/bin/env bash
# The operator's machine: Ansible, two revisions of the package, an inventory, and clients of the cluster.
: "${lab:?}" "${tools:?}" "${hosts:?}"

# Ansible starts hundreds of Python processes, which must not each compile it again.
unset PYTHONDONTWRITEBYTECODE WEIRLINE_TOKEN
export PYTHONPYCACHEPREFIX=$tools/ansible-bytecode LC_ALL=C.UTF-8
unset "${!ANSIBLE_@}"
export TMPDIR=$lab ANSIBLE_CONFIG=$lab/ansible.cfg ANSIBLE_HOME=$lab/ansible-home

prepare_operator() {
    cat >"$ANSIBLE_CONFIG" <<END
[defaults]
inventory = $lab/inventory.ini
interpreter_python = /usr/bin/python3
module_compression = ZIP_STORED
timeout = 60
[ssh_connection]
pipelining = true
ssh_args = -F $lab/ssh_config
END
    cat >"$lab/inventory.ini" <<END
[weirline]
host1 ansible_host=$(address_of 1) weirline_node_id=1
host2 ansible_host=$(address_of 2) weirline_node_id=2 weirline_disks_erase="['/dev/nvme0n1']"
host3 ansible_host=$(address_of 3) weirline_node_id=3 weirline_disks_file_system=ext4 weirline_disks_erase="['/dev/nvme0n1']"
[weirline_monitoring]
host1
END
    ansible-galaxy collection install --force ./ansible >"$lab/galaxy.log" 2>&1 </dev/null
    engine/cli/package/build --binary "$WEIRLINE_BINARY" --out "$lab" --fast --revision 1 >/dev/null
    engine/cli/package/build --binary "$WEIRLINE_BINARY" --out "$lab" --fast --revision 2 >/dev/null
    choose 1 '{}'
}

# Sets the package's revision and the node's further settings in the inventory.
choose() {
    mkdir -p "$lab/group_vars"
    cat >"$lab/group_vars/all.yml" <<END
ansible_connection: ssh
ansible_user: root
weirline_command: $WEIRLINE_BINARY
weirline_package_file: $(echo "$lab"/weirline_*-"$1"_*.deb)
weirline_kafka: true
weirline_settings: $2
weirline_disks_devices: [/dev/nvme0n1]
weirline_cpus: ["{{ ($(python3 -c 'import os; print(sorted(os.sched_getaffinity(0)))') * 4)[weirline_node_id] }}"]
weirline_client_networks: [192.0.2.1/32]
weirline_wait_seconds: 240
monitoring_prometheus_group: root
monitoring_reload: []
END
}

# Runs a playbook as verbosely as people do when they debug, so that the logs show whether a secret gets out.
play() {
    local status=0
    ansible-playbook -vvv --diff "weirline.appliance.$1" "${@:2}" >"$lab/play.log" 2>&1 </dev/null || status=$?
    cat "$lab/play.log" >>"$lab/plays.log"
    return "$status"
}

# Runs a client command, with the admin token unless another is set.
client() {
    WEIRLINE_TOKEN=${WEIRLINE_TOKEN-$(cat "$lab/secrets/admin.token")} "$WEIRLINE_BINARY" "$@" \
        --server "https://$(address_of 1):7680" --ca "$lab/secrets/ca.pem"
}

# Prints a Python expression of `it`, the JSON on the standard input.
pick() { python3 -c "import json, sys; it = json.load(sys.stdin); print($1)"; }

# expect WHAT ACTUAL WANTED
expect() {
    [ "$2" = "$3" ] || { printf '%s:\n%s\nis not\n%s\n' "$@" >&2 && return 1; }
}

# expect_in TEXT PART...
expect_in() {
    local part
    for part in "${@:2}"; do
        [[ $1 == *"$part"* ]] || { printf 'no "%s" in:\n%s\n' "$part" "${1: -3000}" >&2 && return 1; }
    done
}

# Succeeds if the command fails.
refused() {
    if "$@"; then echo "should have failed: $*" >&2 && return 1; fi
}

on_each_host() {
    local host
    for host in "${hosts[@]}"; do on_host "$host" "$@"; done
}

show_logs() {
    local host
    grep -v '^<' "$lab/play.log" | tail -n 80 | cut -c 1-600
    tail -n 20 "$lab/waiting" "$lab"/{galaxy,publisher,consumer}.log
    for host in "${hosts[@]}"; do
        echo "-- host $host"
        tail -n 5 "$lab/host$host/console"
        on_host "$host" journalctl --no-pager --lines 40 --unit "'weirline*'"
    done
} 2>/dev/null
