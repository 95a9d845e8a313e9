---
- name: Restart all nodes together, if they cannot work beside the new version
  hosts: "{{ weirline_group | default('weirline') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: weirline.appliance.weirline
        tasks_from: upgrade_together
      # Only the installed binary can tell, and check mode installs none.
      when: not ansible_check_mode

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
