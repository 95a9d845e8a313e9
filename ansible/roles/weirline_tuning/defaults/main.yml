---
weirline_tuning_udp_buffer_bytes: 4194304
weirline_tuning_scheduler: none
weirline_tuning_governor: performance
weirline_tuning_irq_cpus: all
