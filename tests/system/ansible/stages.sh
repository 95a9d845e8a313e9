#!/usr/bin/env bash
# What the suite shows, in order. Each stage starts from what the one before has left.
# shellcheck disable=SC2016 # commands in single quotes are for the hosts' shells
: "${lab:?}" "${hosts:?}"

recap() { sed -n '/^PLAY RECAP/,$s/^\(host.\) .*\(changed=[0-9]*\).*\(failed=[0-9]*\).*/\1 \2 \3/p' "$lab/play.log" | xargs; }
invocations() { on_each_host systemctl show weirline --value --property InvocationID; }
served_certificates() {
    local host
    for host in "${hosts[@]}"; do
        python3 -c "import ssl; print(ssl.get_server_certificate(('$(address_of "$host")', 7680)))" | sha256sum
    done
}
event() { echo "{\"specversion\":\"1.0\",\"id\":\"$1\",\"source\":\"/lab\",\"type\":\"tick\",\"partitionkey\":\"$1\"}"; }

# Every node is up, holds each partition, and has nothing left to copy.
expect_whole_cluster() {
    client cluster wait --timeout 4m >/dev/null
    expect "the nodes" "$(client cluster status --json | pick '[(n["id"], n["state"], n["replicas"]) for n in it["nodes"]]')" \
        "[(1, 'up', 3), (2, 'up', 3), (3, 'up', 3)]"
}

the_tarball_holds_the_binary_unit_manual_and_completions() {
    expect_in "$(tar --list --file "$lab"/weirline-*.tar.gz)" /usr/bin/weirline /system/weirline.service \
        /man1/weirline.1.gz /man1/weirline-doctor.1.gz /completions/weirline /_weirline /weirline.fish
}

# The hosts share this machine's kernel, so the script is shown plain files in its place.
tuning_sets_each_knob_of_a_mock_kernel() (
    tune=$PWD/engine/cli/package/tune
    mkdir "$lab/mock" && cd "$lab/mock" || exit
    mkdir -p proc/sys/net/core proc/irq/{40,41,42,50,60} sys/class/{net/eth{0,1},block} sys/devices/system/cpu/cpufreq/policy0 \
        sys/devices/{bridge/{msi_irqs/60,card/msi_irqs/{40,41,42}},slot/{msi_irqs/50,virtio0/features},nvme9n1/{queue,nvme9n1p1/partition}}
    ln -s ../../../devices/bridge/card sys/class/net/eth0/device
    ln -s ../../../devices/slot/virtio0 sys/class/net/eth1/device
    ln -s ../../devices/nvme9n1/nvme9n1p1 sys/class/block/
    knobs=(proc/sys/net/core/{r,w}mem_max sys/devices/{nvme9n1/queue/scheduler,system/cpu/cpufreq/policy0/scaling_governor}
        proc/irq/{40,41,42,50,60}/smp_affinity_list)
    echo 7 | tee "${knobs[@]}" >/dev/null
    echo 9000 >proc/sys/net/core/wmem_max
    UDP_BUFFER_BYTES=4096 DEVICES=nvme9n1p1 SCHEDULER=none GOVERNOR=performance IRQ_CPUS=0-1,4 "$tune" proc sys >/dev/null
    expect "the knobs" "$(cat "${knobs[@]}" | xargs)" "4096 9000 none performance 0 1 4 0 7"
)

check_mode_changes_nothing_on_a_bare_host() {
    play install --check --limit host1
    expect "what check mode made" "$(on_host 1 'find /etc /usr /var -xdev -name "*weirline*"; blkid -p /dev/nvme0n1')" ""
    refused test -e "$lab/secrets"
}

a_disk_that_holds_data_is_refused() {
    on_host 2 mkswap --quiet /dev/nvme0n1
    on_host 3 'echo ledger >/dev/nvme0n1 && sync /dev/nvme0n1'
    refused ansible host2,host3 -m weirline.appliance.data_disk -a 'device=/dev/nvme0n1 label=weirline0' \
        >"$lab/play.log" 2>&1 </dev/null
    expect_in "$(cat "$lab/play.log")" "holds data (swap)" "holds data (of no known kind)"
    expect "the disk" "$(on_host 3 head -c 6 /dev/nvme0n1)" ledger
}

one_playbook_installs_a_secured_cluster() {
    play install
    expect_in "$(on_host 1 'systemctl show weirline; findmnt /var/lib/weirline/disk0; systemctl show weirline-tuning')" \
        "StatusText=Serving" "User=weirline" "UnitFileState=enabled" "/dev/nvme0n1 xfs" "ConditionResult=no"
    expect "systemd's objections" "$(on_host 1 'systemd-analyze verify --man=no /usr/lib/systemd/system/weirline* 2>&1')" ""

    expect "what Git ignores of the secrets" "$(cat "$lab/secrets/.gitignore")" "*"

    client topic create orders --partitions 3 >/dev/null
    client subscription create orders billing >/dev/null
    event first | client publish orders >/dev/null
    expect "the event" "$(client consume orders --subscription billing --max 1 | pick 'it["id"]')" first
    expect_in "$(WEIRLINE_TOKEN='' refused client topic list 2>&1)" 401
    expect_whole_cluster

    bash -c "echo >/dev/udp/$(address_of 1)/7900"
    wait_until on_host 1 'nft list chain inet weirline nodes | grep "counter packets 1 "'
    refused timeout 1 bash -c "echo >/dev/tcp/$(address_of 1)/7900"
}

a_second_run_changes_nothing() {
    local before
    before=$(invocations)
    play install
    expect "the second run" "$(recap)" "host1 changed=0 failed=0 host2 changed=0 failed=0 host3 changed=0 failed=0"
    expect "the processes" "$(invocations)" "$before"
    refused grep -q "still runs its earlier" "$lab/play.log"
}

# One producer and one consumer of the SDK, with its default deadlines, which run until the_load_lost_nothing.
start_load() {
    client consume orders --subscription billing >"$lab/consumed" 2>"$lab/consumer.log" &
    (
        sent=0
        while [ ! -e "$lab/enough" ]; do
            for _ in 1 2 3 4 5; do event $((++sent)); done
            sleep 0.5
        done
        echo "$sent" >"$lab/sent"
    ) | client publish orders --json >"$lab/published" 2>"$lab/publisher.log" &
    wait_until test -s "$lab/consumed"
}

a_bad_setting_stops_the_upgrade_at_the_first_node() {
    local before
    before=$(invocations)
    choose 1 '{limits: {event_byte: 4096}}'
    refused play upgrade
    expect_in "$(cat "$lab/play.log")" 'did you mean `event_bytes`?'
    expect "the processes" "$(invocations)" "$before"

    # This one is valid, so it shows only when the node starts: the host has no such address.
    choose 2 '{node: {quic: "192.0.2.99:7700"}}'
    refused play upgrade
    expect_in "$(cat "$lab/play.log")" "did not become ready" "cannot listen on UDP"
    expect "the revisions" "$(on_each_host dpkg-query --show weirline | sed 's/.*-//' | xargs)" "2 1 1"
    expect "the other nodes' processes" "$(invocations | tail -n 2)" "$(tail -n 2 <<<"$before")"
}

an_upgrade_restarts_one_node_at_a_time() {
    choose 2 '{limits: {event_bytes: 4096}}'
    play upgrade
    expect "the revisions" "$(on_each_host dpkg-query --show weirline | sed 's/.*-//' | xargs)" "2 2 2"
    expect "the running binaries" \
        "$(on_each_host 'readlink /proc/$(systemctl show weirline --value --property MainPID)/exe' | uniq)" /usr/bin/weirline
    # Each node stopped, and was ready again, before the next one stopped. The hosts share a clock.
    on_each_host 'for edge in Exit Enter; do systemctl show weirline --value -p Active${edge}TimestampMonotonic; done' |
        sort --numeric-sort --check
    expect_in "$(event "$(printf '%05000d' 0)" | refused client publish orders 2>&1)" 4096
    expect_whole_cluster
}

certificates_rotate_without_a_restart() {
    local processes certificates keys
    processes=$(invocations) certificates=$(served_certificates) keys=$(cat "$lab"/secrets/nodes/*.key)
    play rotate_certificates
    expect "the different certificates" "$( (served_certificates && echo "$certificates") | sort -u | wc -l)" 6
    refused test "$(cat "$lab"/secrets/nodes/*.key)" = "$keys"
    on_host 1 systemctl reload weirline
    wait_until on_host 1 "journalctl --unit weirline | grep -q 'reloaded the settings'"
    expect "the processes" "$(invocations)" "$processes"
}

a_rebooted_host_comes_back_by_itself() {
    local boot identity
    boot=$(on_host 2 cat /proc/sys/kernel/random/boot_id)
    identity=$(on_host 2 stat --format "%w" /var/lib/weirline/disk0/data/metadata)
    on_host 2 systemctl reboot 2>/dev/null || true
    hang_up 2
    wait_until on_host 2 "! grep -q $boot /proc/sys/kernel/random/boot_id && systemctl is-active weirline weirline-firewall"
    expect "its data" "$(on_host 2 stat --format "%w" /var/lib/weirline/disk0/data/metadata)" "$identity"
    on_host 2 nft list table inet weirline >/dev/null
    expect_whole_cluster
}

# The first seed, because it is the one that could found a second cluster.
a_wiped_host_is_replaced() {
    local cluster
    cluster=$(client cluster status --json | pick 'it["id"]')
    destroy_host 1
    make_host 1
    wait_until on_host 1 true
    play replace_node -e weirline_target=host1
    expect "the cluster" "$(client cluster status --json | pick 'it["id"]')" "$cluster"
    expect_whole_cluster
}

a_node_is_removed_and_added_again() {
    play remove_node -e weirline_target=host3
    expect "the members" "$(client cluster status --json | pick '[n["id"] for n in it["nodes"]]')" "[1, 2]"
    refused on_host 1 "nft list table inet weirline | grep -q $(address_of 3)"
    refused play replace_node -e weirline_target=host3
    expect_in "$(cat "$lab/play.log")" "The node has data"
    on_host 3 'cd /var/lib/weirline/disk0 && mkdir more && echo kept >more/ledger'
    play replace_node -e weirline_target=host3 -e weirline_wipe=true \
        -e '{"weirline_data_dirs": ["/var/lib/weirline/disk0/data", "/var/lib/weirline/disk0/more"]}'
    expect "a file that was not the node's" "$(on_host 3 cat /var/lib/weirline/disk0/more/ledger)" kept
    expect_whole_cluster
}

has_consumed_all() { diff <(grep -o '"id":"[0-9]*"' "$lab/consumed" | tr -dc '0-9\n' | sort -nu) <(seq "$1"); }

the_load_lost_nothing() {
    local sent
    touch "$lab/enough"
    wait_until test -s "$lab/published"
    sent=$(cat "$lab/sent")
    expect "stored, rejected and unknown" "$(pick 'it["stored"], it["rejected"], it["unknown"]' <"$lab/published")" "$sent 0 0"
    expect "the events in the log" \
        "$(client topic show orders --json | pick 'sum(p["end_offset"] for p in it["partition_states"])')" "$((sent + 1))"
    wait_until has_consumed_all "$sent"
    echo "$sent events published, each stored once and consumed"
}

a_file_of_topics_is_applied() {
    local file=$lab/weirline.yaml
    client export | sed 's/^topics:$/&\n  invoices: {partitions: 1, retention_ms: 30d}/' >"$file"
    play apply -e "weirline_apply_file=$file" --check
    expect_in "$(cat "$lab/play.log")" invoices changed=1
    refused client topic show invoices >/dev/null 2>&1
    play apply -e "weirline_apply_file=$file"
    expect_in "$(client topic show invoices)" 30d
    play apply -e "weirline_apply_file=$file"
    expect_in "$(cat "$lab/play.log")" changed=0
}

a_backup_is_made_and_verified() {
    play backup
    expect_in "$(on_host 1 weirline restore --check /var/backups/weirline/weirline)" orders
    play backup -e weirline_backup_keep=1
    expect_in "$(on_host 1 systemctl list-timers)" weirline-backup.timer
    on_host 1 systemctl start weirline-backup.service
    expect_in "$(on_host 1 ls /var/backups/weirline/weirline/backups | cut -c-10 | xargs echo kept)" "kept 0000000003"
}

monitoring_gets_a_token_for_metrics_alone() {
    local token
    play monitoring
    token=$(on_host 1 cat /etc/prometheus/weirline/token)
    expect_in "$(python3 -c 'import ssl, sys, urllib.request as web
request = web.Request(sys.argv[1], headers={"Authorization": "Bearer " + sys.argv[2]})
tls = web.HTTPSHandler(context=ssl.create_default_context(cafile=sys.argv[3]))
print(web.build_opener(web.ProxyHandler({}), tls).open(request).read())' \
        "https://$(address_of 2):7680/metrics" "$token" "$lab/secrets/ca.pem")" weirline_
    expect_in "$(WEIRLINE_TOKEN=$token refused client topic delete orders 2>&1)" 403
    expect_in "$(on_host 1 'cd /etc/prometheus/weirline && ls . /var/lib/grafana/dashboards && cat scrape.yml')" \
        weirline-alerts.yml weirline-dashboard.json "$(address_of 3):7680"
}

no_secret_is_in_a_log_or_a_support_bundle() {
    expect_in "$(on_host 2 weirline doctor --bundle /root/bundle.tar.gz 2>&1)" "node 3 answers over HTTP and QUIC" "0 failures"
    on_host 2 tar --extract --to-stdout --file /root/bundle.tar.gz >"$lab/bundle.log"
    expect_in "$(cat "$lab/bundle.log")" "is ready" metadata_leader
    on_each_host journalctl --no-pager >"$lab/journals.log"
    {
        cat "$lab/secrets/admin.token"
        on_host 1 cat /etc/prometheus/weirline/token
        echo
        echo "PRIVATE KEY"
    } | grep . >"$lab/patterns"
    refused grep --files-with-matches --fixed-strings --file "$lab/patterns" "$lab"/{plays,bundle,journals}.log
}
