"""How many connections the benchmark holds at once."""

import resource

MOST_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
_SPARE_DESCRIPTORS = 1500  # an agent keeps 1,024 for itself and for other pods, and has some open at rest
# A proxy needs two descriptors for each, so a low limit on open files means fewer. The result says how many.
IDLE_CONNECTIONS = min(10_000, (MOST_DESCRIPTORS - _SPARE_DESCRIPTORS) // 2)
MOST_CONNECTIONS = IDLE_CONNECTIONS + 32
