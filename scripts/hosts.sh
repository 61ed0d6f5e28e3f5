#!/usr/bin/env bash
# Runs a command beside some "hosts": network namespaces named node0, node1, ..., joined by a bridge.
#
#   scripts/hosts.sh COUNT COMMAND [ARGUMENT...]
#
# The command runs on one more host, `switch`. There `on-host NUMBER PROGRAM` runs a program on a host, and
# `ip link set nodeNUMBER down` cuts that host off. Nothing can reach the outside, and all ends with the command.
# Needs Debian's iproute2, and root or user namespaces. The exit status is the command's.
set -euo pipefail

fail() { echo "${0##*/}: $*" >&2; exit 2; }

[[ $# -gt 1 && $1 =~ ^[1-9][0-9]*$ && $1 -le 250 ]] || fail "usage: ${0##*/} COUNT COMMAND [ARGUMENT...], with 1 to 250 hosts"
PATH=$PATH:/usr/sbin:/sbin
for program in ip nsenter setpriv unshare; do
  command -v "$program" >/dev/null || fail "$program is missing: apt-get install iproute2 util-linux"
done

# When the inner run of this script ends, the kernel ends all processes in its namespaces, and the networks with them.
if (($$ != 1)); then
  as_root=()
  ((EUID == 0)) || as_root=(--map-root-user)
  exec setpriv --pdeathsig KILL unshare "${as_root[@]}" --net --uts --pid --kill-child --mount-proc "$BASH" "$0" "$@"
fi

count=$1 subnet=10.77.0
shift
mount -t tmpfs tmpfs /run
hostname switch
ip -batch - <<BATCH
link set lo up
link add switch type bridge
address add $subnet.254/24 dev switch
link set switch up
BATCH
printf '127.0.0.1 localhost\n%s switch\n' "$subnet.254" >/run/hosts
for ((number = 0; number < count; number++)); do
  name=node$number address=$subnet.$((number + 1))
  echo "$address $name" >>/run/hosts
  ip netns add "$name"
  ip link add "$name" master switch up type veth peer name eth0 netns "$name"
  ip -netns "$name" -batch - <<<"link set lo up"$'\n'"address add $address/24 dev eth0"$'\n'"link set eth0 up"
done
mount --bind /run/hosts /etc/hosts

mkdir /run/bin
cat >/run/bin/on-host <<'SCRIPT'
#!/bin/sh
name=node$1
shift
exec nsenter --net="/run/netns/$name" unshare --uts --mount sh -c 'hostname "$0" && exec "$@"' "$name" "$@"
SCRIPT
chmod +x /run/bin/on-host
# Not `exec`: process 1 must reap the orphans, and takes no signal that it has no handler for.
PATH=/run/bin:$PATH "$@"
exit
