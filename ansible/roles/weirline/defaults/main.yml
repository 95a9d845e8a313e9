---
# meta/argument_specs.yml describes each of these.
weirline_group: weirline
weirline_cluster_name: weirline
weirline_topology: both
weirline_address: "{{ ansible_host | default(inventory_hostname) }}"
weirline_listen: "{{ '::' if ':' in weirline_address else '0.0.0.0' }}"
weirline_http_port: 7680
weirline_quic_port: 7700
weirline_peer_port: 7900
weirline_kafka: false
weirline_kafka_port: 9092
weirline_cpus: []
weirline_data_dirs: >-
  {{ range(weirline_disks_devices | default([]) | length) | map('string')
     | map('regex_replace', '^(.+)$', '/var/lib/weirline/disk\1/data')
     | list or ['/var/lib/weirline/data'] }}
weirline_archive_url: ""
weirline_archive_options: {}
weirline_settings: {}
weirline_log_format: text

weirline_package_file: ""
weirline_package_version: ""

weirline_secrets_dir: "{{ inventory_dir }}/secrets"
weirline_command: weirline
weirline_issue_certificates: true
weirline_certificate_names: []
weirline_certificate_days: 365
weirline_extra_authorities: []

weirline_firewall: true
weirline_client_networks: [0.0.0.0/0, "::/0"]
weirline_peer_networks: []

weirline_drain: "{{ groups[weirline_group] | length in [2, 3] }}"
weirline_start_seconds: 600
weirline_wait_seconds: 3600
weirline_wipe: false
weirline_backup_dir: /var/backups/weirline
weirline_backup_url: ""
weirline_backup_environment: {}
weirline_backup_schedule: daily
weirline_backup_keep: 7
weirline_backup_keep_for: ""
weirline_apply_file: "{{ inventory_dir }}/weirline.yaml"
weirline_apply_prune: false
