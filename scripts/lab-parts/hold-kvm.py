"""Keeps a virtual CPU with its interrupt controller switched off, for as long as the lab runs.

KVM rewrites its own code whenever the first such CPU comes or the last goes, as happens with every guest. QEMU's
emulation can then run the half-written code on the lab's other CPU, which panics the lab.
"""

import fcntl
import os
import signal
import struct

CREATE_VM, CREATE_IRQCHIP, CREATE_VCPU, SET_MSRS = 0xAE01, 0xAE60, 0xAE41, 0x4008AE89
APIC_BASE, DISABLED = 0x1B, 0xFEE00000

machine = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), CREATE_VM, 0)
fcntl.ioctl(machine, CREATE_IRQCHIP, 0)
cpu = fcntl.ioctl(machine, CREATE_VCPU, 0)
fcntl.ioctl(cpu, SET_MSRS, struct.pack("IIIIQ", 1, 0, APIC_BASE, 0, DISABLED))
if os.fork() == 0:
    signal.pause()
