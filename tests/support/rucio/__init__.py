"""A real Rucio server on loopback, which all tests of a run share. The fixture `rucio` gives a Tenant."""
