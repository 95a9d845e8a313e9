---
- name: Issue the certificates that are missing or about to expire
  ansible.builtin.command:
    argv: >-
      {%- set words = [weirline_command, 'cert', '--json', '--dir', weirline_secrets_dir] -%}
      {%- for member in weirline_members -%}
      {%- set _ = words.extend(['--node', member.name ~ '=' ~ member.names | join(',')]) -%}
      {%- endfor -%}
      {{ words + ['--days', weirline_certificate_days | string] }}
  delegate_to: localhost
  become: false
  run_once: true
  register: weirline_issued
  changed_when: weirline_issued.rc == 0 and (weirline_issued.stdout | from_json).changed
  when: weirline_issue_certificates | bool

- name: Install the credentials
  # In check mode nothing was issued.
  when: not ansible_check_mode or (weirline_own_files ~ '.pem') is file and (weirline_secrets_dir ~ '/admin.token') is file
  vars:
    weirline_own_files: "{{ weirline_secrets_dir }}/nodes/{{ inventory_hostname }}"
  block:
    - name: Keep the secrets out of the inventory's repository
      ansible.builtin.copy:
        content: "*\n"
        dest: "{{ weirline_secrets_dir }}/.gitignore"
        mode: "0600"
        force: false
      delegate_to: localhost
      become: false
      run_once: true

    - name: Install the authority
      ansible.builtin.copy:
        content: |
          {{ query('ansible.builtin.file', weirline_secrets_dir ~ '/ca.pem', *weirline_extra_authorities) | join(weirline_line_end) }}
        dest: /etc/weirline/ca.pem
        mode: "0644"
      vars:
        weirline_line_end: "\n"

    # They share a file, so that the node never reads the one without the other.
    - name: Install the certificate and its key
      ansible.builtin.copy:
        content: |
          {{ lookup('ansible.builtin.file', weirline_own_files ~ '.pem') }}
          {{ lookup('ansible.builtin.file', weirline_own_files ~ '.key') }}
        dest: /etc/weirline/node.pem
        group: weirline
        mode: "0640"
      no_log: true
      diff: false

    - name: Install the admin token
      ansible.builtin.copy:
        content: |
          {{ lookup('ansible.builtin.password', weirline_secrets_dir ~ '/admin.token', length=48, chars=['ascii_letters', 'digits']) }}
        dest: /etc/weirline/admin.token
        group: weirline
        mode: "0640"
      no_log: true
      diff: false
      when: weirline_with_token | default(true)
