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
      when: weirline_node.running and weirline_drain | bool
      block:
        # The run that ends the drain may be a later one.
        - name: Note that the drain is to end
          ansible.builtin.file:
            path: "{{ weirline_drain_note }}"
            state: touch
            mode: "0644"

        - name: Take its work away
          ansible.builtin.command: "{{ weirline_admin }} cluster drain {{ weirline_node_id }} --wait={{ weirline_wait_seconds }}s"
          changed_when: true

    - name: Stop it and start it
      ansible.builtin.import_tasks: become_ready.yml
      vars:
        weirline_wanted_state: restarted

- name: Give it work again, if an upgrade has drained it
  ansible.builtin.shell:
    cmd: "{{ weirline_admin }} cluster resume {{ weirline_node_id }} && rm {{ weirline_drain_note }}"
    removes: "{{ weirline_drain_note }}"
  register: weirline_resumed
  until: weirline_resumed is succeeded
  delay: 2

- name: Wait for its replicas
  ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
  changed_when: false
