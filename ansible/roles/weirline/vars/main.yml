---
weirline_admin: /usr/local/sbin/weirline-admin
weirline_backup_place: "{{ weirline_backup_url or weirline_backup_dir ~ '/' ~ weirline_cluster_name ~ '/' }}"
weirline_backup_command: >-
  {{ [weirline_admin, 'backup', weirline_backup_place, '--keep=' ~ weirline_backup_keep]
     + (['--keep-for=' ~ weirline_backup_keep_for] if weirline_backup_keep_for else []) }}
weirline_drain_note: /etc/weirline/drained-for-upgrade
# This host's defaults are not another's, so each member is described from the inventory alone.
weirline_members: >-
  {%- set members = [] -%}
  {%- for name in groups[weirline_group] if name != weirline_leaving | default('') -%}
  {%- set host = hostvars[name] -%}
  {%- set address = host.weirline_address | default(host.ansible_host) | default(name) -%}
  {%- set _ = members.append({
        'name': name,
        'id': host.weirline_node_id | default(0) | int,
        'address': address,
        'peer': ('[%s]:%s' if ':' in address else '%s:%s') % (address, host.weirline_peer_port | default(7900)),
        'names': ([address] + host.weirline_certificate_names | default([])) | unique}) -%}
  {%- endfor -%}
  {{ members | sort(attribute='id') }}
weirline_other_member: "{{ groups[weirline_group] | reject('eq', inventory_hostname) | first }}"
weirline_ports_each: "{{ [weirline_host.cpus, weirline_cpus | length] | max }}"
weirline_tools:
  nft: nftables
  mkfs.xfs: xfsprogs
  mkfs.ext4: e2fsprogs
weirline_needed_tools: >-
  {{ (['nft'] if weirline_firewall | bool else [])
     + (['mkfs.' ~ weirline_disks_file_system | default('xfs')] if weirline_disks_devices | default([]) else []) }}
weirline_archive_dirs: >-
  {{ [weirline_settings.archive.url | default(weirline_archive_url)] | select('match', 'file://')
     | map('regex_replace', '^file://', '') | map('urldecode') | list }}
