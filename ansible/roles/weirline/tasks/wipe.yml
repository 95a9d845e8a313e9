---
- name: Look at the host
  ansible.builtin.import_tasks: inspect.yml

- name: Delete the node's data
  when: weirline_host.used_data_dirs | length > 0
  block:
    - name: Ask another node about the cluster
      ansible.builtin.command: "{{ weirline_admin }} cluster status --json"
      delegate_to: "{{ weirline_other_member }}"
      register: weirline_status
      changed_when: false
      check_mode: false

    - name: Refuse unless told to, and unless every other node is up
      ansible.builtin.assert:
        that:
          - weirline_wipe | bool
          - weirline_cluster.metadata_leader is not none
          - weirline_cluster.nodes | rejectattr('live') | rejectattr('id', 'eq', weirline_node_id | int) | list | length == 0
        fail_msg: The node has data. To delete it, bring every other node up and set weirline_wipe=true.
        quiet: true
      vars:
        weirline_cluster: "{{ weirline_status.stdout | from_json }}"

    - name: Wait until the others have everything
      ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
      changed_when: false
      when: weirline_host.running

    - name: Stop the node
      ansible.builtin.systemd_service:
        name: weirline
        state: stopped

    # Those in the node's own file: one that only the inventory names may hold something else.
    - name: Empty its directories
      ansible.builtin.command:
        argv: [find, "{{ item }}", -xdev, -mindepth, "1", -delete]
        removes: "{{ item }}"
      loop: "{{ weirline_host.used_data_dirs | reverse | list }}"
