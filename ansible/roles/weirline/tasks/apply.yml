---
- name: Apply the topics, subscriptions, agents and tenants
  ansible.builtin.command:
    argv: >-
      {{ [weirline_admin, 'apply', '--file', '-', '--json']
         + (['--prune'] if weirline_apply_prune | bool else [])
         + (['--dry-run'] if ansible_check_mode else []) }}
    stdin: "{{ lookup('ansible.builtin.file', weirline_apply_file) | string }}"
  register: weirline_applied
  changed_when: weirline_applied.rc == 0 and (weirline_applied.stdout | from_json).changed
  failed_when: false
  check_mode: false
  # The file may hold the secrets of sinks. What the command prints holds none.
  no_log: true

- name: Stop if the file was refused
  ansible.builtin.fail:
    msg: "{{ weirline_applied.stderr | default(weirline_applied.msg, true) }}"
  when: weirline_applied.rc != 0

- name: Say what changed
  ansible.builtin.debug:
    msg: "{{ (weirline_applied.stdout | from_json).changes }}"
