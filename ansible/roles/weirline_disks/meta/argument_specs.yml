---
argument_specs:
  main:
    short_description: Format empty devices, and mount them at /var/lib/weirline/disk0 and so on
    options:
      weirline_disks_devices:
        description: The block devices for the node's data. Add to the end, and keep the order.
        type: list
        elements: path
        default: []
      weirline_disks_file_system:
        description: What a device is formatted with. One that is formatted already stays as it is.
        type: str
        choices: [xfs, ext4]
        default: xfs
      weirline_disks_erase:
        description: Those of the devices whose present content, other than a node's, may be destroyed.
        type: list
        elements: path
        default: []
