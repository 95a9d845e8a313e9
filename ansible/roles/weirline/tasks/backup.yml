---
- name: Make the directory for backups
  ansible.builtin.file:
    path: "{{ weirline_backup_dir }}"
    state: directory
    mode: "0700"

- name: Name the backup
  ansible.builtin.set_fact:
    weirline_backup_file: "{{ weirline_backup_dir }}/{{ weirline_cluster_name }}-{{ now(utc=true, fmt='%Y%m%dT%H%M%SZ') }}.tar"

- name: Back the cluster up
  ansible.builtin.command:
    argv: ["{{ weirline_admin }}", backup, "{{ weirline_backup_file }}"]
  changed_when: true

- name: Verify the backup
  ansible.builtin.command:
    argv: [weirline, restore, --check, "{{ weirline_backup_file }}"]
  changed_when: false

- name: Say where it is
  ansible.builtin.debug:
    msg: "{{ inventory_hostname }}:{{ weirline_backup_file }}"
