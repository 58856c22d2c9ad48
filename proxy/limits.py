"""The proxy's timeouts, in seconds, and its limits. Those of the wire protocol are in relay/frames.py."""

# How long a SYN waits for an address in the pod networks to get a known owner. After that the peer is anonymous,
# unless the agent has received its pod's event and has yet to apply it.
OWNER_WAIT = 2.0
# How long that wait can last while the agent's copy of the cluster is stale. By then the sender has all but given up.
STALE_OWNER_WAIT = 120.0
# How long a client that is no pod is remembered after its last SYN. Load balancers' health checks come more often.
STRANGER_MEMORY = 60.0
# For this long after an address has lost its pod, it is not taken for such a client's. See strangers.py.
VACANCY_MEMORY = 300.0
MAX_REMEMBERED_ADDRESSES = 8192  # of each of those two kinds, on one node
# How long a refused tunnel is retried. A proxy accepts tunnels on every port, so a refusal usually means that the far
# agent has yet to hear of an enrolment. After this long it is taken to be a firewall, and the application is refused.
DISAGREEMENT_WAIT = 3.0
# The pause between two attempts at a tunnel, which doubles from the first value to the second.
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.05, 2.0

# How long a tunnel's dial waits before it starts again. The kernel retransmits a SYN ever more slowly, and would notice
# the end of a long outage up to a minute late. A dial that starts again this often never pauses for more than 2 s.
DIAL_TIMEOUT = 5.0
HANDSHAKE_TIMEOUT = 5.0
# How long a peer's SYN keeps its slot after it has been answered. See tunnels/accept.py.
USUAL_ROUND_TRIP = 0.1
# From releasing a SYN until its connection reaches the listener. It allows for two lost packets.
ACCEPT_TIMEOUT = 5.0
# An application whose backlog stays full this long is reported as silent, and the client's next SYN tries again.
APPLICATION_TIMEOUT = 10.0
# How long a sender waits for the far proxy to answer a request.
ANSWER_TIMEOUT = 2 * APPLICATION_TIMEOUT
# How long a peer has to finish a frame that it has begun. Keepalives take as long to give up, and for the same reason:
# the cause may be a partition that will heal.
FRAME_TIMEOUT = 180.0
# After a reset, a tunnel that is not ready again this soon is closed. Dialling another is cheaper than waiting.
RESET_TIMEOUT = 2.0

# A link whose peer has gone dark is reset within this long, unless a setting says otherwise.
PEER_TIMEOUT = 30.0
# How long a pod's removal waits for its peers to take the last bytes that it has sent.
PARTING_TIMEOUT = 10.0
# How often the relay is told that policy is still being enforced. Its grants lapse 30 s after the last time.
HEARTBEAT_INTERVAL = 5.0

# How often the kernel is asked whether an application still waits in connect(). One that gives up sends nothing.
ABANDONMENT_CHECK = 0.5
# A SYN that is known to be younger than this counts as still wanted, and the kernel is not asked.
FRESH_SYN = 0.02
# When a pod has no room for another held SYN, one that has waited this long may be dropped to make room.
STUCK_SYN = 0.5
# Linux retransmits a SYN for 127 s. A silent denial is logged once in that time, not for each retransmission.
SYN_LIFETIME = 130.0
# For each pod and direction: how many silent denials are remembered as logged, and how many decisions are cached.
MAX_REMEMBERED_DENIALS = 4096
MAX_CACHED_DECISIONS = 256

# How many sets of labels the meter tells apart on one node. Any more are counted together.
MAX_PAIR_SERIES, MAX_VERDICT_SERIES = 2000, 1000
# How long a counter is kept after its last change, so that a brief job's figures are still there to be scraped.
COUNTER_LIFETIME = 1800.0

# How long a hand-over waits for connections that are being set up. One that takes longer starts again in the new agent.
SETTLING_TIME = 0.1

IDLE_TUNNEL_LIFETIME = 60.0
# A pod keeps this many idle tunnels to each peer and port for the whole of their lifetime.
MAX_IDLE_TUNNELS = 64
# Idle tunnels beyond that number last this long. If they were closed at once, a busy pod would handshake all the time.
SURPLUS_LIFETIME = 1.0
# TCP keepalives start well before the few minutes after which cloud firewalls and load balancers forget an idle flow.
KEEPALIVE_IDLE, KEEPALIVE_INTERVAL, KEEPALIVE_PROBES = 60, 15, 8

# How much may wait unsent in each of the proxy's sockets. It is kept small, since each stalled reader fills it.
MAX_UNSENT_BYTES = 128 << 10

# How many SYNs one pod may start on before the others get a turn: alone, and when another pod is connecting too.
SYNS_PER_TURN, SYNS_PER_CONTENDED_TURN = 16, 2
# For this long after its last SYN, a pod still counts as connecting.
CONTENTION_MEMORY = 1.0
# A pod has a backlog once its queue of SYNs has not been empty for the first of these times. If other pods are
# connecting too, it then pauses for the second before each turn, so that they find the agent idle.
TOLERATED_BACKLOG, FLOOD_PAUSE = 0.1, 0.001
# A pod with a backlog also skips, in each turn, up to this many SYNs that nobody is waiting for. An incoming SYN is
# taken for one of those once it has been queued this long, since a dial that still waits has sent another by then.
STALE_SYNS_PER_TURN, STALE_SYN = 32, 2.0
