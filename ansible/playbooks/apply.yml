---
- name: Make the cluster match a file
  hosts: "{{ weirline_target | default(weirline_group | default('weirline') ~ '[0]') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: apply
