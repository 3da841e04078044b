"""Runs the real kernel source on the host, against a software `hw/`."""

from falchion.devices.emulator.device import EmulatorDevice

__all__ = ["EmulatorDevice"]
