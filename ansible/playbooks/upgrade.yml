---
- name: Upgrade or reconfigure one node at a time
  hosts: "{{ weirline_group | default('weirline') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: 1
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: upgrade
