#!/bin/bash
# Run up.sh with these arguments, print its status, and hold the cluster until standard input ends. Then remove it and
# its directory. So a test run that is killed leaves nothing behind either.
here=$(dirname "$0")
"$here/up.sh" "$@" </dev/null >&2
(echo $?)  # in a subshell, which takes the SIGPIPE if the caller is gone
read -r _
"$here/down.sh" "$1" && rm -rf --one-file-system "$1"
