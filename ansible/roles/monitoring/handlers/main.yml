---
- name: Reload Prometheus
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    state: reloaded
  loop: "{{ monitoring_reload }}"
