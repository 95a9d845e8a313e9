---
- name: Install the alert rules
  ansible.builtin.copy:
    src: weirline-alerts.yml
    dest: "{{ monitoring_prometheus_dir }}/"
    mode: "0644"
    directory_mode: "0755"
  notify: Reload Prometheus

- name: Install the dashboard
  ansible.builtin.copy:
    src: weirline-dashboard.json
    dest: "{{ monitoring_dashboard_dir }}/"
    mode: "0644"
    directory_mode: "0755"
  when: monitoring_dashboard_dir | length > 0

- name: Read the authority from a node
  ansible.builtin.slurp:
    src: /etc/weirline/ca.pem
  delegate_to: "{{ monitoring_nodes[0] }}"
  register: monitoring_authority

- name: Install the authority
  ansible.builtin.copy:
    content: "{{ monitoring_authority.content | b64decode }}"
    dest: "{{ monitoring_prometheus_dir }}/ca.pem"
    mode: "0644"
  notify: Reload Prometheus

- name: Look for a token
  ansible.builtin.stat:
    path: "{{ monitoring_prometheus_dir }}/token"
    get_checksum: false
  register: monitoring_token_file

- name: Give Prometheus a token
  when: not monitoring_token_file.stat.exists and not ansible_check_mode
  no_log: true
  block:
    - name: Make a token that can only monitor
      ansible.builtin.command: /usr/local/sbin/weirline-admin token create default --monitor --json
      delegate_to: "{{ monitoring_nodes[0] }}"
      register: monitoring_token
      changed_when: true

    - name: Install the token
      ansible.builtin.copy:
        content: "{{ (monitoring_token.stdout | from_json).token }}"
        dest: "{{ monitoring_prometheus_dir }}/token"
        group: "{{ monitoring_prometheus_group }}"
        mode: "0640"
      diff: false

- name: Write the scrape job
  ansible.builtin.template:
    src: scrape.yml.j2
    dest: "{{ monitoring_prometheus_dir }}/scrape.yml"
    mode: "0644"
  notify: Reload Prometheus
