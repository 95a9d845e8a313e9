---
- name: Bring the host's files up to date
  ansible.builtin.import_tasks: converge.yml

- name: Examine the host as the node's user
  # The unit sets the limits, so those of this login say nothing.
  ansible.builtin.command: >-
    runuser -u weirline -- weirline doctor --json
    --only settings,certificates,kernel,io-uring,file-system,sync,udp-buffers,offloads,clock
  register: weirline_doctor
  changed_when: false
  when: not weirline_host.running

- name: Show what could be better
  ansible.builtin.debug:
    msg: "{{ (weirline_doctor.stdout | from_json).findings | rejectattr('level', 'eq', 'ok') | list }}"
  when: weirline_doctor is not skipped

- name: Start the node
  ansible.builtin.systemd_service:
    name: weirline
    enabled: true
    state: started
    # A seed is ready only once the others have started.
    no_block: true
  when: weirline_host.running or not ansible_check_mode

- name: Wait for the node
  ansible.builtin.import_tasks: become_ready.yml
  vars:
    weirline_wanted_state: started
  when: not weirline_host.running and not ansible_check_mode

- name: Wait for its replicas
  ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
  changed_when: false

- name: See whether the running node has the new files
  weirline.appliance.node_info:
  register: weirline_node
  when: weirline_host.running

- name: Say what is left to do
  ansible.builtin.debug:
    msg: The node still runs its earlier binary or settings. Run weirline.appliance.upgrade to restart it safely.
  when: weirline_node.outdated | default(false)
