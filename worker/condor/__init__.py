"""The only way to HTCondor: the typed writer and the gateway."""
