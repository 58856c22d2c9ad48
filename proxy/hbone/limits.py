"""The timeouts of links, in seconds, and their limits. Those that the peer is told of are in `http2`."""

MOST_OWN_STREAMS = 100  # on one link, after which a client dials another

MOST_UNPROVED = 256  # for each pod: links that wait for their handshake, or are in it

GREETING_TIMEOUT = 5.0
CLIENT_IDLE_TIMEOUT = 60.0
SERVER_IDLE_TIMEOUT = 330.0  # ztunnel keeps an idle link for 5 minutes, and should be the one to close it
GOAWAY_NOTICE = 1.0
CLOSING_TIMEOUT = 30.0  # for the last bytes of streams that ended well
FAILING_TIMEOUT = 1.0  # for the GOAWAY that says why
# pyOpenSSL cannot start a KeyUpdate, so a link takes no new stream long before AES-GCM's limit.
MOST_SENT_BYTES = 64 << 30

MOST_UNSENT_DATA = 256 << 10
MOST_UNSENT = 4 << 20  # with the answers to PINGs and the like, which cannot wait for room
LARGEST_WINDOW = 4 << 20
WINDOW_BUDGET = 64 << 20
LONGEST_TURN = 0.005
RESETS_PER_SECOND, RESET_BURST = 100, 500
