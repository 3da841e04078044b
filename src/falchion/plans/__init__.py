"""Plans: the CUTLASS Python interface, as a front door to `ops`."""
