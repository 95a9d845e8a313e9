---
- name: Give one node at a time a new key and certificate
  hosts: "{{ weirline_group | default('weirline') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: rotate
