"""This machine as an infra: the hosts applier with one host, which holds any number of nodes."""
