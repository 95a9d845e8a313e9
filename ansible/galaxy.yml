---
namespace: weirline
name: appliance
version: 0.2.0
description: Takes Debian hosts to a tuned, secured Weirline cluster, and runs it without downtime
readme: README.md
authors:
  - The Weirline authors
license:
  - Apache-2.0
repository: https://example.invalid/weirline
tags:
  - infrastructure
  - linux
build_ignore:
  - .ansible
  - .ansible-lint
  - examples/secrets
