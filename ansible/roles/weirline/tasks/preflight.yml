---
- name: Look at the host
  ansible.builtin.import_tasks: inspect.yml

- name: Refuse what cannot work
  ansible.builtin.assert:
    that: weirline_faults | length == 0
    fail_msg: "{{ weirline_faults | join(' ') }}"
    quiet: true
  vars:
    weirline_ids: "{{ weirline_members | map(attribute='id') | list }}"
    weirline_faults: "{{ weirline_rules | rejectattr('holds') | map(attribute='fault') | list }}"
    weirline_rules:
      - holds: "{{ weirline_host.systemd and 'dpkg' not in weirline_host.missing_commands }}"
        fault: The host must be Debian, or a relative of it, booted with systemd.
      - holds: "{{ weirline_ids | min | int > 0 and weirline_ids | unique | length == weirline_ids | length }}"
        fault: Each host of the group needs a weirline_node_id of its own, from 1.
      - holds: "{{ (weirline_peer_port | int - weirline_quic_port | int) | abs >= weirline_ports_each | int }}"
        fault: Each core has a QUIC port and a peer port, and the two ranges overlap.
      - holds: "{{ (weirline_http_port | int - weirline_peer_port | int) not in range(weirline_ports_each | int) }}"
        fault: Each core has a peer port, and weirline_http_port is one of them.
      - holds: "{{ weirline_host.used_data_dirs[:1] in [[], weirline_data_dirs[:1]] }}"
        fault: >-
          The node's data is in {{ weirline_host.used_data_dirs | join(', ') }}, and it would start empty in
          {{ weirline_data_dirs[0] }}.
          To move it, run replace_node with weirline_wipe=true.
      - holds: >-
          {{ not weirline_host.has_credentials
             or (weirline_secrets_dir ~ '/ca.pem') is file and (weirline_secrets_dir ~ '/admin.token') is file }}
        fault: >-
          The node has credentials, but {{ weirline_secrets_dir }} lacks ca.pem or admin.token, and new ones would lock
          out every client. Restore that directory, or name it in weirline_secrets_dir.
