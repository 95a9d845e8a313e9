---
- name: Load the firewall rules
  ansible.builtin.systemd_service:
    name: weirline-firewall
    state: "{{ 'reloaded' if weirline_firewall | bool else 'stopped' }}"
  when: not ansible_check_mode

- name: Reread the units
  ansible.builtin.systemd_service:
    daemon_reload: true
