---
- name: Make the directory for backups
  ansible.builtin.file:
    path: "{{ weirline_backup_dir }}"
    state: directory
    mode: "0700"

- name: See what the installed version can do
  ansible.builtin.command: weirline backup --help
  register: weirline_backup_help
  changed_when: false
  check_mode: false

- name: Back up with 0.1.0, which writes only whole files
  when: "'--keep' not in weirline_backup_help.stdout"
  ansible.builtin.import_tasks: backup_to_file.yml

- name: Schedule backups, and take one
  when: "'--keep' in weirline_backup_help.stdout"
  ansible.builtin.import_tasks: backup_on_schedule.yml
