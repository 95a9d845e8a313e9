#!/usr/bin/env bash
# Three booted Debian hosts on a private network, each with SSH and one empty disk.
#
# They share one root, each under its own overlay, and this machine's kernel. Everything made here is named after $lab,
# a directory: the network namespaces, the control groups and the files behind the loop devices.
: "${lab:?}" "${tools:?}"
lab_name=$(basename "$lab")
root=$tools/ansible-root
hosts=(1 2 3)
host_packages=systemd,systemd-sysv,dbus,openssh-server,python3,nftables,xfsprogs,passwd,mount

# The documentation range of RFC 5737, which exists only inside the lab's namespaces.
address_of() { echo "192.0.2.1$1"; }

# Runs a command on the lab's network, where the operator's machine is.
in_lab() { nsenter --net="/run/netns/$lab_name" "$@"; }

on_host() { in_lab ssh -F "$lab/ssh_config" "$(address_of "$1")" "${@:2}"; }

# The release is this machine's, so that the binary under test finds its C library.
build_root() {
    local release mirror
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    [ "$(cat "$root/.built" 2>/dev/null)" != "$release $host_packages" ] || return 0
    # shellcheck disable=SC2016 # apt expands the field
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" "Component: main" | sed -n 1p)
    rm -rf --one-file-system "$root"
    # The private mount namespace takes the root's /dev, /proc and /sys with it, however this ends.
    unshare --mount mmdebstrap --quiet --variant=essential --include="$host_packages" --skip=cleanup/apt,check/qemu \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        "$release" "$root" "deb ${mirror:?apt knows no mirror for $release} $release main"
    rm -rf "$root/var/lib/apt/lists" "$root/var/cache/apt" "$root/etc/hostname"
    # A host must leave the shared kernel's settings, clock and disks alone.
    systemctl --quiet --root "$root" mask systemd-sysctl systemd-binfmt systemd-pstore console-getty fstrim.timer
    echo "$release $host_packages" >"$root/.built"
}

make_network() {
    ip netns add "$lab_name"
    in_lab ip -batch - <<END
link set lo up
link add switch type bridge
address add 192.0.2.1/24 dev switch
link set switch up
END
    ssh-keygen -q -t ed25519 -N '' -f "$lab/key"
    cat >"$lab/ssh_config" <<END
User root
IdentityFile $lab/key
IdentitiesOnly yes
UserKnownHostsFile $lab/known_hosts
KexAlgorithms curve25519-sha256
BatchMode yes
ConnectTimeout 60
ServerAliveInterval 20
LogLevel ERROR
ControlMaster auto
ControlPath $lab/ssh-%h
ControlPersist 20m
END
    echo "192.0.2.* $(cat "$root/etc/ssh/ssh_host_ed25519_key.pub")" >"$lab/known_hosts"
}

# Where systemd keeps its control groups: one tree, or two on a machine with the older layout.
cgroup_trees() { findmnt --raw --noheadings --output TARGET,FSTYPE,OPTIONS | awk '$2 == "cgroup2" || /name=systemd/ { print $1 }'; }

# A new machine: an untouched root, an empty disk and a cable to the switch.
make_host() {
    local home=$lab/host$1
    mkdir -p "$home"/{changes/root/.ssh,work,root}
    cp "$lab/key.pub" "$home/changes/root/.ssh/authorized_keys"
    truncate --size 4G "$home/disk"
    losetup --find --show "$home/disk" >"$home/device"
    ip netns add "$lab_name-$1"
    in_lab ip link add "port$1" master switch up type veth peer eth0 address "02:00:00:00:00:0$1" netns "$lab_name-$1"
    ip -netns "$lab_name-$1" -batch - <<END
link set lo up
address add $(address_of "$1")/24 dev eth0
link set eth0 up
END
    power_on "$1" </dev/null >>"$home/console" 2>&1 &
    echo $! >"$home/supervisor"
}

# Boots the host, and again whenever it asks for a reboot.
power_on() {
    local home=$lab/host$1 status=133 tree
    while [ "$status" = 133 ] && [ ! -e "$home/off" ]; do
        status=0
        (
            for tree in $(cgroup_trees); do
                mkdir -p "$tree/$lab_name-$1"
                echo "$BASHPID" >"$tree/$lab_name-$1/cgroup.procs"
            done
            # shellcheck disable=SC2016 # the inner shell expands them
            exec unshare --mount sh -c 'mount -t overlay overlay -o "$1" "$0" && shift && exec "$@"' \
                "$home/root" "lowerdir=$root,upperdir=$home/changes,workdir=$home/work" \
                systemd-nspawn --quiet --boot --register=no --keep-unit --console=passive --link-journal=no \
                --resolv-conf=off --timezone=off --directory="$home/root" --machine="$lab_name-$1" --hostname="host$1" \
                --network-namespace-path="/run/netns/$lab_name-$1" --capability=CAP_NET_ADMIN \
                --drop-capability=CAP_MKNOD --bind="$(cat "$home/device"):/dev/nvme0n1" \
                --system-call-filter='io_uring_setup io_uring_enter io_uring_register'
        ) || status=$?
        remove_cgroups "$1"
        # A kernel that boots has no firewall rules.
        ip netns exec "$lab_name-$1" nft flush ruleset
    done
}

remove_cgroups() {
    local tree
    for tree in $(cgroup_trees); do
        [ ! -d "$tree/$lab_name-$1" ] || find "$tree/$lab_name-$1" -depth -type d -delete || true
    done
}

# Pulls the plug on a host and throws it away, disk and all.
destroy_host() {
    local home=$lab/host$1 tree
    [ -d "$home" ] || return 0
    touch "$home/off"
    hang_up "$1"
    while [ -e "$home/supervisor" ] && kill -0 "$(cat "$home/supervisor")" 2>/dev/null; do
        for tree in $(cgroup_trees); do
            # The death of a host's init takes its other processes along, and then nspawn tidies up.
            xargs --no-run-if-empty kill -KILL <"$tree/$lab_name-$1/payload/init.scope/cgroup.procs" || true
        done 2>/dev/null
        sleep 0.1
    done
    [ ! -s "$home/device" ] || losetup --detach "$(cat "$home/device")"
    in_lab ip link delete "port$1" || true
    ip netns delete "$lab_name-$1" || true
    rm -rf --one-file-system "$home"
}

hang_up() { in_lab ssh -F "$lab/ssh_config" -O exit "$(address_of "$1")" 2>/dev/null || true; }

# Repeats a command until it succeeds.
wait_until() {
    local deadline=$((SECONDS + 300))
    until "$@" >"$lab/waiting" 2>&1; do
        if [ "$SECONDS" -gt "$deadline" ]; then
            echo "gave up waiting for: $*" >&2
            cat "$lab/waiting" >&2
            return 1
        fi
        sleep 0.5
    done
}

start_lab() {
    local host
    make_network
    for host in "${hosts[@]}"; do make_host "$host"; done
    for host in "${hosts[@]}"; do wait_until on_host "$host" true; done
}

destroy_lab() {
    local host
    for host in "${hosts[@]}"; do destroy_host "$host"; done
    [ ! -e "/run/netns/$lab_name" ] || ip netns delete "$lab_name"
    rm -rf --one-file-system "$lab"
}
