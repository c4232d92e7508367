"""Ops and products over the channels at each point, which every model shares."""
