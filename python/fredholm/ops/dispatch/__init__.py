"""How a call reaches a kernel: registration with torch, the choice of a path, and the call."""
