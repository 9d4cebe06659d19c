"""Sends many tasks through the service while breaking it, then audits the schedds and the outputs."""
