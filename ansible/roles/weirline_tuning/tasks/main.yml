---
- name: Write what is to be tuned
  ansible.builtin.template:
    src: tuning.env.j2
    dest: /etc/weirline/tuning.env
    mode: "0644"
  notify: Tune the host
