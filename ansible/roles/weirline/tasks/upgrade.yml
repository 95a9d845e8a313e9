---
- name: Bring the host's files up to date
  ansible.builtin.import_tasks: converge.yml

- name: See whether the running node has them
  weirline.appliance.node_info:
  register: weirline_node

- name: Restart the node
  when:
    - weirline_node.outdated or not weirline_node.running
    - not ansible_check_mode
  block:
    # A node that is down already can make nothing worse, and may be what the cluster is waiting for.
    - name: Wait until the cluster can spare the node
      ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
      changed_when: false
      when: weirline_node.running

    - name: Drain the node
      ansible.builtin.command: "{{ weirline_admin }} cluster drain {{ weirline_node_id }} --wait={{ weirline_wait_seconds }}s"
      changed_when: true
      when: weirline_node.running and weirline_drain | bool

    - name: Stop it and start it
      ansible.builtin.import_tasks: become_ready.yml
      vars:
        weirline_wanted_state: restarted

    - name: Give it work again
      ansible.builtin.command: "{{ weirline_admin }} cluster resume {{ weirline_node_id }}"
      changed_when: true
      register: weirline_resumed
      until: weirline_resumed is succeeded
      delay: 2
      when: weirline_drain | bool

    - name: Wait for its replicas
      ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
      changed_when: false
