"""A real resolver, for the benchmark and the tests. Run it with `programs.environment()`."""

from bench import programs

_OPTIONS = (
    *("--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--log-facility=-"),
    *("--user=", "--group="),  # it stays who it is, since a user namespace has no other user
    *("--no-hosts", "--no-resolv"),  # it reads none of the machine's names, and asks none of its resolvers
)


def command(*options: str) -> list[str]:
    return [programs.debian_program("dnsmasq", "dnsmasq-base"), *_OPTIONS, *options]
