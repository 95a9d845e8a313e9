---
- name: See whether the kernel is this host's own
  listen: Tune the host
  weirline.appliance.node_info:
    commands: [irqbalance]
  register: weirline_tuning_host

- name: Keep irqbalance from moving the interrupts again
  listen: Tune the host
  ansible.builtin.systemd_service:
    name: irqbalance
    state: stopped
    enabled: false
  when:
    - not weirline_tuning_host.container
    - weirline_tuning_irq_cpus | string | length > 0
    - "'irqbalance' not in weirline_tuning_host.missing_commands"

- name: Apply the tuning
  listen: Tune the host
  ansible.builtin.systemd_service:
    name: weirline-tuning
    state: restarted
  when: not weirline_tuning_host.container and not ansible_check_mode
