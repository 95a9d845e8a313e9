---
weirline:
  hosts:
    node1.example.com:
      weirline_node_id: 1
    node2.example.com:
      weirline_node_id: 2
    node3.example.com:
      weirline_node_id: 3
  vars:
    weirline_cluster_name: prod
    weirline_package_file: "{{ inventory_dir }}/weirline_0.2.0-1_amd64.deb"
    # Names under /dev/disk/by-id or by-path stay the same across boots, which these may not.
    weirline_disks_devices: [/dev/nvme1n1]
    weirline_client_networks: [10.0.0.0/8]
    weirline_settings:
      limits:
        event_bytes: 2097152

# Optional: where Prometheus and Grafana run.
weirline_monitoring:
  hosts:
    metrics.example.com:
