---
- name: Write the variables of the store
  ansible.builtin.template:
    src: backup.env.j2
    dest: /etc/weirline/backup.env
    mode: "0600"
  no_log: true
  diff: false

- name: Install weirline-admin, which reads them
  ansible.builtin.template:
    src: weirline-admin.j2
    dest: "{{ weirline_admin }}"
    mode: "0755"

- name: Back the cluster up, and prune
  ansible.builtin.command:
    argv: "{{ weirline_backup_command }}"
  changed_when: true

- name: Verify the backup
  ansible.builtin.command:
    argv: ["{{ weirline_admin }}", restore, --check, "{{ weirline_backup_place }}"]
  register: weirline_backup_check
  changed_when: false

- name: Check the schedule
  ansible.builtin.command:
    argv: [systemd-analyze, calendar, "{{ weirline_backup_schedule }}"]
  changed_when: false
  when: weirline_backup_schedule | length > 0

- name: Write the units
  ansible.builtin.template:
    src: "{{ item }}.j2"
    dest: /etc/systemd/system/{{ item }}
    mode: "0644"
  loop: [weirline-backup.service, weirline-backup.timer]

- name: Start or stop the timer
  ansible.builtin.systemd_service:
    name: weirline-backup.timer
    daemon_reload: true
    enabled: "{{ weirline_backup_schedule | length > 0 }}"
    state: "{{ 'started' if weirline_backup_schedule | length > 0 else 'stopped' }}"
  when: not ansible_check_mode

- name: Say where the backups are
  ansible.builtin.debug:
    msg: "{{ [inventory_hostname ~ ': ' ~ weirline_backup_place] + weirline_backup_check.stdout_lines | default([]) }}"
