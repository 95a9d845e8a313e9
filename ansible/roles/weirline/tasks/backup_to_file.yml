---
- name: Name the backup
  ansible.builtin.set_fact:
    weirline_backup_file: "{{ weirline_backup_dir }}/{{ weirline_cluster_name }}-{{ now(utc=true, fmt='%Y%m%dT%H%M%SZ') }}.tar"

- name: Write the file
  ansible.builtin.command:
    argv: ["{{ weirline_admin }}", backup, "{{ weirline_backup_file }}"]
  changed_when: true

- name: Verify the file
  ansible.builtin.command:
    argv: [weirline, restore, --check, "{{ weirline_backup_file }}"]
  changed_when: false

- name: Say where the file is
  ansible.builtin.debug:
    msg: "{{ inventory_hostname }}:{{ weirline_backup_file }}. Run this playbook again after the upgrade, to schedule backups."
