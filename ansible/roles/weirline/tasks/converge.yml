---
- name: Check the inventory and the host
  ansible.builtin.import_tasks: preflight.yml

- name: Install the package
  ansible.builtin.import_tasks: package.yml

- name: Prepare the disks
  ansible.builtin.import_role:
    name: weirline.appliance.weirline_disks

- name: Tune the host
  ansible.builtin.import_role:
    name: weirline.appliance.weirline_tuning

- name: Guard the ports
  ansible.builtin.import_tasks: firewall.yml

# A later failure would otherwise leave them written but never applied.
- name: Apply the tuning and the rules
  ansible.builtin.meta: flush_handlers

- name: Install the certificates and the token
  ansible.builtin.import_tasks: credentials.yml

- name: Write the settings
  ansible.builtin.import_tasks: settings.yml

- name: Have systemd read the unit
  ansible.builtin.meta: flush_handlers
