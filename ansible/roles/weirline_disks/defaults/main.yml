---
weirline_disks_devices: []
weirline_disks_file_system: xfs
weirline_disks_erase: []
