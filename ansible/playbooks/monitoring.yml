---
- name: Set up monitoring
  hosts: "weirline_monitoring"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.monitoring
