---
- name: Move the node's replicas to the others, and drop it
  ansible.builtin.command: "{{ weirline_admin }} cluster remove {{ weirline_node_id }} --wait={{ weirline_wait_seconds }}s"
  delegate_to: "{{ weirline_other_member }}"
  register: weirline_removal
  changed_when: weirline_removal.rc == 0
  failed_when: weirline_removal.rc != 0 and 'there is no node' not in weirline_removal.stderr

- name: Stop it for good, if its host is still there
  ansible.builtin.systemd_service:
    name: weirline
    enabled: false
    state: stopped
  ignore_unreachable: true
