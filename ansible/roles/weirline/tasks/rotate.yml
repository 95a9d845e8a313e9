---
- name: Check the inventory and the host
  ansible.builtin.import_tasks: preflight.yml

- name: Drop the node's key and certificate from the control machine
  ansible.builtin.file:
    path: "{{ weirline_secrets_dir }}/nodes/{{ inventory_hostname }}.{{ item }}"
    state: absent
  loop: [pem, key]
  delegate_to: localhost
  become: false
  when: weirline_issue_certificates | bool

- name: Issue and install new ones
  ansible.builtin.import_tasks: credentials.yml
  vars:
    weirline_with_token: false

- name: Wait until the node serves the new certificate
  weirline.appliance.node_info:
    host: "{{ weirline_address }}"
    port: "{{ weirline_http_port }}"
  register: weirline_node
  until: weirline_node.serves_certificate
  retries: 60
  delay: 1

- name: Check that it is trusted, and that the cluster is whole
  ansible.builtin.command: "{{ weirline_admin }} cluster wait --timeout {{ weirline_wait_seconds }}s"
  changed_when: false
