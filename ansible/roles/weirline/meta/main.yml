---
galaxy_info:
  author: The Weirline authors
  description: Installs, secures and runs a Weirline node
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm]
