---
galaxy_info:
  author: The Weirline authors
  description: Gives Prometheus and Grafana what they need to watch a Weirline cluster
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm]
