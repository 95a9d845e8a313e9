---
- name: Format the devices that are empty
  weirline.appliance.data_disk:
    device: "{{ item }}"
    label: weirline{{ index }}
    file_system: "{{ weirline_disks_file_system }}"
    erase: "{{ item in weirline_disks_erase }}"
  loop: "{{ weirline_disks_devices }}"
  loop_control:
    index_var: index
  register: weirline_disks_found

- name: Write a mount unit for each
  ansible.builtin.template:
    src: disk.mount.j2
    dest: /etc/systemd/system/var-lib-weirline-disk{{ item.index }}.mount
    mode: "0644"
  loop: "{{ weirline_disks_found.results }}"
  loop_control:
    label: "{{ item.item }}"
  register: weirline_disks_units

- name: Mount them
  ansible.builtin.systemd_service:
    name: "var-lib-weirline-disk{{ item.item.index }}.mount"
    daemon_reload: "{{ item is changed }}"
    state: started
  loop: "{{ weirline_disks_units.results }}"
  loop_control:
    label: "{{ item.item.item }}"
  when: not (ansible_check_mode and item is changed)
