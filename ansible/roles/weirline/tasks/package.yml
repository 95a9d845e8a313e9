---
- name: Install the missing tools
  ansible.builtin.apt:
    name: "{{ weirline_host.missing_commands | map('extract', weirline_tools) | list }}"
    cache_valid_time: 3600
  when: weirline_host.missing_commands | length > 0

- name: Install the package from the apt sources
  ansible.builtin.apt:
    name: "weirline{{ '=' ~ weirline_package_version if weirline_package_version else '' }}"
    allow_downgrade: true
    update_cache: true
  when: weirline_package_file | length == 0

- name: Install the package from a file
  when: weirline_package_file | length > 0
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ weirline_package_file }}"
        dest: /var/cache/weirline.deb
        mode: "0644"
      diff: false
      register: weirline_copy

    # The apt module needs python3-apt, which a host without a mirror cannot get.
    - name: Install the copy
      ansible.builtin.command: >-
        dpkg --force-confold {{ '' if weirline_copy is changed else '--skip-same-version' }} --install /var/cache/weirline.deb
      environment:
        LC_ALL: C
      register: weirline_dpkg
      changed_when: "'Setting up' in weirline_dpkg.stdout"
