---
# The first host alone gets the new files here, so that a rolling upgrade still stops at its first failure.
- name: Bring the first host's files up to date
  ansible.builtin.import_tasks: converge.yml
  when: inventory_hostname == ansible_play_hosts_all[0]

- name: Ask the installed and the running binary for their format versions
  weirline.appliance.node_info:
    formats: true
  register: weirline_versions

- name: Compare them
  ansible.builtin.set_fact:
    weirline_new_is_behind: "{{ weirline_old | selectattr('oldest', 'gt', weirline_new.newest) | list | length > 0 }}"
    weirline_new_is_ahead: "{{ weirline_old | selectattr('newest', 'lt', weirline_new.oldest) | list | length > 0 }}"
    weirline_none_runs: "{{ weirline_all | selectattr('running') | list | length == 0 }}"
  vars:
    weirline_all: "{{ ansible_play_hosts_all | map('extract', hostvars, 'weirline_versions') | list }}"
    weirline_new: "{{ weirline_all[0].installed_formats }}"
    weirline_old: "{{ weirline_all | map(attribute='running_formats') | reject('none') | list }}"

- name: Refuse a version that cannot open the data
  ansible.builtin.assert:
    that: not weirline_new_is_behind
    fail_msg: >-
      The package is older than the format of the running nodes, and could not open their data. No node was stopped.
      Name the newer package again and run upgrade, which puts it back on {{ ansible_play_hosts_all[0] }}.
    quiet: true

- name: Refuse to leave a node behind
  ansible.builtin.assert:
    that: not weirline_new_is_ahead or groups[weirline_group] | difference(ansible_play_hosts_all) | length == 0
    fail_msg: The running nodes cannot work beside the new version. No node was stopped. Run upgrade without --limit.
    quiet: true

# Where none runs, as after a run that broke off here, one node alone would wait for its majority for ever.
- name: Restart the cluster
  when: weirline_new_is_ahead or weirline_none_runs
  block:
    - name: Bring every host's files up to date
      ansible.builtin.import_tasks: converge.yml

    # The running nodes may talk over UDP, and would hide a firewall that passes nothing else.
    - name: Try TCP to the first and the last peer port of every other host
      weirline.appliance.node_info:
        knock: >-
          {%- set ports = [] -%}
          {%- for member in weirline_members if member.name != inventory_hostname -%}
          {%- set first = member.peer.rsplit(':', 1)[1] | int -%}
          {%- set cores = hostvars[member.name].weirline_versions.cores | default(1) -%}
          {%- for port in [first, first + cores - 1] | unique if member.name in ansible_play_hosts_all -%}
          {%- set _ = ports.append({'host': member.address, 'port': port}) -%}
          {%- endfor -%}
          {%- endfor -%}
          {{ ports }}
      register: weirline_paths

    - name: Refuse to stop nodes that could not find each other again
      ansible.builtin.assert:
        that: weirline_paths.unreached | length == 0
        fail_msg: >-
          Nodes talk to each other over TCP, and this host cannot reach {{ weirline_paths.unreached | join(', ') }}.
          No node was stopped. Open the peer ports for TCP in every firewall between the hosts, and run upgrade again.
        quiet: true

    - name: Stop every node
      ansible.builtin.systemd_service:
        name: weirline
        state: stopped

    - name: Start every node
      ansible.builtin.systemd_service:
        name: weirline
        state: started
        no_block: true

    - name: Wait for every node
      ansible.builtin.import_tasks: become_ready.yml
      vars:
        weirline_wanted_state: started
