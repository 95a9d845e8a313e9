---
- name: Install the cluster
  hosts: "{{ weirline_group | default('weirline') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
