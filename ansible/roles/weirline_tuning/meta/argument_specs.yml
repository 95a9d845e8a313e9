---
argument_specs:
  main:
    short_description: Tune the kernel now and at each start of the node, except in a container
    options:
      weirline_tuning_udp_buffer_bytes:
        description: The least for net.core.rmem_max and wmem_max. A higher value is kept.
        type: int
        default: 4194304
      weirline_tuning_scheduler:
        description: The I/O scheduler of weirline_disks_devices. Empty leaves it alone.
        type: str
        default: none
      weirline_tuning_governor:
        description: The CPU frequency governor. Empty leaves it alone.
        type: str
        default: performance
      weirline_tuning_irq_cpus:
        description: >-
          The CPUs for the network cards' interrupts, as in 0-1,8, or all. Empty leaves them, and irqbalance, alone.
        type: str
        default: all
