---
- name: Look at the host
  weirline.appliance.node_info:
    commands: "{{ ['dpkg'] + weirline_needed_tools }}"
    resolve: "{{ weirline_members | map(attribute='address') | list + weirline_peer_networks }}"
  register: weirline_host
