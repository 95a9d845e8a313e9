---
argument_specs:
  main:
    short_description: Take a host to a running, secured node
    description: Restarts no node that runs. The upgrade entry point does that.
    options: &options
      weirline_node_id:
        description: The node's id, from 1. It is unique in the cluster and stays with the node's data.
        type: int
        required: true
      weirline_group:
        description: The inventory group that lists every node of the cluster.
        type: str
        default: weirline
      weirline_cluster_name:
        description: Fixed once the cluster has formed.
        type: str
        default: weirline
      weirline_topology:
        description: Fixed once the cluster has formed.
        type: str
        choices: [both, sticky_local_pull, partition_owned_pull]
        default: both
      weirline_address:
        description: The name or IP address at which clients and nodes reach this node. By default, that of its SSH.
        type: str
      weirline_listen:
        description: The IP address to listen on. By default, all of them.
        type: str
      weirline_http_port:
        description: The TCP port for HTTPS.
        type: int
        default: 7680
      weirline_quic_port:
        description: The first UDP port for clients. Each core has one.
        type: int
        default: 7700
      weirline_kafka:
        description: Whether the nodes serve Kafka clients. Set it for the whole group.
        type: bool
        default: false
      weirline_kafka_port:
        description: The first TCP port for Kafka clients. Each core has one.
        type: int
        default: 9092
      weirline_peer_port:
        description: The first TCP port for other nodes. Each core has one.
        type: int
        default: 7900
      weirline_cpus:
        description: The CPUs to run a core on. Empty means all.
        type: list
        elements: int
        default: []
      weirline_data_dirs:
        description: By default one on each of weirline_disks_devices, or else /var/lib/weirline/data.
        type: list
        elements: path
      weirline_archive_url:
        description: Where tiered topics keep old events, as s3://bucket/prefix, or as file:///directory on a shared mount.
        type: str
        default: ""
      weirline_archive_options:
        description: For S3, such as endpoint, region, access_key_id and secret_access_key.
        type: dict
        default: {}
      weirline_settings:
        description: More tables and keys for the node's file. They override what the role would write.
        type: dict
        default: {}
      weirline_log_format:
        description: The form of the node's log.
        type: str
        choices: [text, json]
        default: text
      weirline_package_file:
        description: A .deb on the control machine. If empty, the package comes from the host's own apt sources.
        type: str
        default: ""
      weirline_package_version:
        description: The version to take from the apt sources. If empty, an installed one is kept.
        type: str
        default: ""
      weirline_secrets_dir:
        description: Where the control machine keeps the authority, keys and admin token. By default, beside the inventory.
        type: path
      weirline_command:
        description: The weirline binary of the control machine, which issues the certificates.
        type: str
        default: weirline
      weirline_issue_certificates:
        description: If false, you put ca.pem, nodes/HOST.pem and nodes/HOST.key into the secrets directory.
        type: bool
        default: true
      weirline_certificate_names:
        description: More names for this node's certificate, such as that of a load balancer.
        type: list
        elements: str
        default: []
      weirline_certificate_days:
        description: How long a node's certificate lasts.
        type: int
        default: 365
      weirline_extra_authorities:
        description: PEM files on the control machine that nodes also trust, while the authority is being changed.
        type: list
        elements: path
        default: []
      weirline_firewall:
        description: Whether to guard the node's ports with an nftables table of their own.
        type: bool
        default: true
      weirline_client_networks:
        description: The networks that may reach the HTTPS, QUIC and Kafka ports, beside the nodes.
        type: list
        elements: str
        default: [0.0.0.0/0, "::/0"]
      weirline_peer_networks:
        description: Further source addresses of the nodes, where they send from others than weirline_address.
        type: list
        elements: str
        default: []
      weirline_drain:
        description: >-
          Whether to drain a node before its restart. True by default for two or three nodes. With more, a drain copies
          every replica away, and the handover of an ordinary stop is enough for topics with three replicas.
        type: bool
      weirline_start_seconds:
        description: How long a node may take to become ready.
        type: int
        default: 600
      weirline_wait_seconds:
        description: How long a drain or the copying of replicas may take.
        type: int
        default: 3600
      weirline_wipe:
        description: Whether replacing a node may delete the data that it still has.
        type: bool
        default: false
      weirline_backup_dir:
        description: The directory, on the host that makes them, for backups. They go in its folder with the cluster's name.
        type: path
        default: /var/backups/weirline
      weirline_backup_url:
        description: An s3://bucket/prefix for backups, in place of the directory.
        type: str
        default: ""
      weirline_backup_environment:
        description: The AWS_ variables for that bucket, such as AWS_ACCESS_KEY_ID.
        type: dict
        default: {}
      weirline_backup_schedule:
        description: When a backup is taken, as systemd's OnCalendar. An empty one stops the timer.
        type: str
        default: daily
      weirline_backup_keep:
        description: How many of the newest backups are kept.
        type: int
        default: 7
      weirline_backup_keep_for:
        description: Backups that are younger than this, such as 30d, are kept too.
        type: str
        default: ""
      weirline_apply_file:
        description: >-
          The file of topics, subscriptions, agents and tenants, on the control machine, as `weirline export` writes it.
          By default weirline.yaml beside the inventory. It may be encrypted with Ansible Vault.
        type: str
      weirline_apply_prune:
        description: Whether applying the file deletes what it lacks, with its events.
        type: bool
        default: false
  upgrade:
    short_description: Apply the package and settings, and restart the node if they have changed
    options: *options
  upgrade_together:
    short_description: Stop all nodes and start them again, if they cannot work beside the new package or none runs
    options: *options
  rotate:
    short_description: Give the node a new key and certificate
    options: *options
  wipe:
    short_description: Make sure that the node has no data, so that it can join afresh
    options: *options
  remove:
    short_description: Take the node out of its cluster
    options: *options
  backup:
    short_description: Back the whole cluster up, now and on a schedule, and prune old backups
    options: *options
  apply:
    short_description: Make the cluster match a file of topics, subscriptions, agents and tenants
    options: *options
