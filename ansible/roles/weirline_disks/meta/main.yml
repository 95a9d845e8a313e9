---
galaxy_info:
  author: The Weirline authors
  description: Formats and mounts a Weirline node's disks
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm]
