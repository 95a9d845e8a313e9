---
- name: Check the choice of node
  hosts: "{{ weirline_group | default('weirline') }}"
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Refuse anything but one member of the group
      ansible.builtin.assert:
        that: weirline_target | default('') in ansible_play_hosts_all
        fail_msg: Name one host of the cluster's group with -e weirline_target=HOST.
        quiet: true
