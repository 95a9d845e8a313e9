---
- name: Look at the host
  ansible.builtin.import_tasks: inspect.yml

- name: Let the members in, and nobody else
  ansible.builtin.import_tasks: firewall.yml
