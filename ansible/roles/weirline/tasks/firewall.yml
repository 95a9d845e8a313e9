---
- name: Write the firewall rules
  ansible.builtin.template:
    src: firewall.nft.j2
    dest: /etc/weirline/firewall.nft
    mode: "0644"
    validate: nft --check --file %s
  notify: Load the firewall rules
  when: weirline_firewall | bool

- name: Remove the firewall rules
  ansible.builtin.file:
    path: /etc/weirline/firewall.nft
    state: absent
  notify: Load the firewall rules
  when: not weirline_firewall | bool
