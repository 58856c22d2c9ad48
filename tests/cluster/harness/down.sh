#!/bin/bash
# Stop the cluster that up.sh started in DIRECTORY, however far it got. The directory and its logs are kept.
set -euo pipefail
W=$(realpath "${1:?usage: down.sh DIRECTORY}")
[ -f "$W/cgroups" ] || exit 0

# Each host's PID 1 is in these cgroups. Its end is the end of its containers, mounts and network namespaces.
end_members() {
    find "$1" -name cgroup.procs -exec cat {} + 2>/dev/null | xargs -r kill -KILL 2>/dev/null || true
}

rm -f "$W"/*/init  # so that nothing enters a process that comes to have the same number
while read -r cg; do end_members "$cg"; done <"$W/cgroups"
while read -r cg; do
    for _ in {1..300}; do
        [ -d "$cg" ] || continue 2
        find "$cg" -depth -type d -delete 2>/dev/null || { end_members "$cg"; sleep 0.1; }
    done
    echo "still in use: $cg" >&2; exit 1
done <"$W/cgroups"
: >"$W/cgroups"
