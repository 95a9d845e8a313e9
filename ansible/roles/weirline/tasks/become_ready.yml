---
- name: Have the node ready
  block:
    - name: Wait until systemd has heard that it is
      ansible.builtin.systemd_service:
        name: weirline
        state: "{{ weirline_wanted_state }}"
      timeout: "{{ weirline_start_seconds }}"
  rescue:
    - name: Read its log
      ansible.builtin.command: journalctl --unit weirline --lines 30 --output cat --no-pager
      register: weirline_journal
      changed_when: false

    - name: Stop here
      ansible.builtin.fail:
        msg: "{{ ['The node did not become ready. Its log ends:'] + weirline_journal.stdout_lines }}"
