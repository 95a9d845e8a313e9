---
- name: Make the data directories
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    owner: weirline
    group: weirline
    mode: "0700"
  loop: "{{ weirline_data_dirs + weirline_archive_dirs }}"

- name: Write the node's file
  ansible.builtin.template:
    src: weirline.toml.j2
    dest: /etc/weirline/weirline.toml
    group: weirline
    mode: "0640"
    validate: weirline doctor --only settings --config %s
  # It may hold the keys to the archive.
  diff: "{{ ansible_diff_mode and not weirline_archive_options }}"

- name: Make the directory for the unit's additions
  ansible.builtin.file:
    path: /etc/systemd/system/weirline.service.d
    state: directory
    mode: "0755"

- name: Fit the unit to the node
  ansible.builtin.template:
    src: node.conf.j2
    dest: /etc/systemd/system/weirline.service.d/node.conf
    mode: "0644"
  notify: Reread the units

- name: Install weirline-admin
  ansible.builtin.template:
    src: weirline-admin.j2
    dest: "{{ weirline_admin }}"
    mode: "0755"
