---
- name: Check the choice of node
  ansible.builtin.import_playbook: check_target.yml

- name: Make sure that the node is empty
  hosts: "{{ weirline_target | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: wipe

- name: Let it join and copy its replicas
  ansible.builtin.import_playbook: add_node.yml
