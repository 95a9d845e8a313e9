---
- name: Check the choice of node
  ansible.builtin.import_playbook: check_target.yml

- name: Remove the node
  hosts: "{{ weirline_target | default([]) }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: remove

- name: Close the other nodes to it
  hosts: "{{ weirline_group | default('weirline') }}:!{{ weirline_target | default('all') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    weirline_leaving: "{{ weirline_target }}"
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: neighbours
