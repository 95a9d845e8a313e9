#!/usr/bin/env bash
# Three booted Debian hosts on a private network, each with SSH and one empty disk.
#
# They share one root, each under its own overlay, and this machine's kernel. All of it goes when the seal ends.
: "${lab:?}" "${tools:?}"
root=$tools/ansible-root
hosts=(1 2 3)
# These would act on the shared kernel, or mount one of its controls.
masked_units=(systemd-{sysctl,binfmt,pstore,modules-load,random-seed}.service console-getty.service {fstrim,e2scrub_all}.timer
    {dev-hugepages,sys-fs-fuse-connections,sys-kernel-{config,debug,tracing}}.mount proc-sys-fs-binfmt_misc.{auto,}mount)

# The documentation range of RFC 5737.
address_of() { echo "192.0.2.1$1"; }

on_host() { ssh -F "$lab/ssh_config" "$(address_of "$1")" "${@:2}"; }

make_network() {
    ip -batch - <<END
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

# A new machine: an untouched root, an empty disk and a cable to the switch.
make_host() {
    local home=$lab/host$1 unit
    mkdir -p "$home"/{changes/{root/.ssh,etc/systemd/system},work,root} "/sys/fs/cgroup/host$1"
    for unit in "${masked_units[@]}"; do ln -s /dev/null "$home/changes/etc/systemd/system/$unit"; done
    cp "$lab/key.pub" "$home/changes/root/.ssh/authorized_keys"
    cp tests/system/ansible/init "$home/changes/init"
    ip netns add "host$1"
    ip link add "port$1" master switch up type veth peer eth0 address "02:00:00:00:00:0$1" netns "host$1"
    ip -netns "host$1" -batch - <<END
link set lo up
address add $(address_of "$1")/24 dev eth0
link set eth0 up
END
    (power_on "$1" </dev/null >>"$home/console" 2>&1 &)
}

# Boots the host, and once more when it has shut down.
power_on() {
    local home=$lab/host$1 file device boot
    echo "$BASHPID" >"/sys/fs/cgroup/host$1/cgroup.procs"
    # Detached while open, the device stays this shell's for as long as it lives, and then goes with its file.
    file=$(mktemp "$tools/ansible-disk.XXXXXX")
    truncate --size 1G "$file"
    device=$(losetup --find --show "$file")
    exec 9<"$device"
    losetup --detach "$device"
    rm "$file"
    for boot in 1 2; do
        mkdir "/sys/fs/cgroup/host$1/boot$boot"
        (
            echo "$BASHPID" >"/sys/fs/cgroup/host$1/boot$boot/cgroup.procs"
            # shellcheck disable=SC2016 # the inner shell expands them
            exec unshare --mount sh -c 'mount -t overlay overlay -o "$1" "$0" && shift && exec "$@"' \
                "$home/root" "lowerdir=$root,upperdir=$home/changes,workdir=$home/work" \
                env --ignore-environment "$(command -v systemd-nspawn)" --quiet --register=no --keep-unit --console=read-only \
                --settings=no --link-journal=no --resolv-conf=off --timezone=off --directory="$home/root" --machine="host$1" \
                --network-namespace-path="/run/netns/host$1" --capability=CAP_NET_ADMIN --bind="$device:/dev/nvme0n1" \
                --drop-capability=CAP_MKNOD,CAP_SYS_BOOT,CAP_SYS_NICE,CAP_SYS_RESOURCE,CAP_SYS_TTY_CONFIG,CAP_AUDIT_CONTROL \
                --system-call-filter='io_uring_setup io_uring_enter io_uring_register' /init
        ) || true
        # A kernel that boots has no firewall rules.
        nsenter --net="/run/netns/host$1" nft flush ruleset
    done
}

# Pulls the plug on a host and throws it away, disk and all.
destroy_host() {
    hang_up "$1"
    echo 1 >"/sys/fs/cgroup/host$1/cgroup.kill"
    wait_until grep 'populated 0' "/sys/fs/cgroup/host$1/cgroup.events"
    find "/sys/fs/cgroup/host$1" -depth -type d -delete
    ip link delete "port$1"
    ip netns delete "host$1"
    rm -rf "$lab/host$1"
}

hang_up() { ssh -F "$lab/ssh_config" -O exit "$(address_of "$1")" 2>/dev/null || true; }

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

start_hosts() {
    local host
    make_network
    for host in "${hosts[@]}"; do make_host "$host"; done
    for host in "${hosts[@]}"; do wait_until on_host "$host" true; done
}
