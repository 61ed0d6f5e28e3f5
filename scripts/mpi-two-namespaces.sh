#!/usr/bin/env bash
# Runs a program under mpirun on two "hosts": network namespaces with their own hostnames, joined by veth.
#
#   scripts/mpi-two-namespaces.sh [--mbit RATE] [--cut-after SECONDS] PROGRAM [ARGUMENT...]
#
# --mbit slows the link to so many megabits a second, each way.
# --cut-after takes the link down that long after both ranks have started, until both have ended.
# Needs root and Debian's openmpi-bin and iproute2. The exit status is mpirun's.
set -euo pipefail

fail() { echo "${0##*/}: $*" >&2; exit 2; }

((EUID == 0)) || fail "needs root, to make namespaces"
for program in mpirun ip setpriv unshare nsenter; do
  command -v "$program" >/dev/null || fail "$program is missing: apt-get install openmpi-bin iproute2"
done

# The first host is a set of unnamed namespaces. When the inner run of this script ends, the kernel ends all
# processes in them, and both networks go with those.
if (($$ != 1)) || [[ -z ${MPI_TWO_NAMESPACES_DIR:-} ]]; then
  dir=$(mktemp -d)
  trap 'rm -rf "$dir"' EXIT
  MPI_TWO_NAMESPACES_DIR=$dir setpriv --pdeathsig KILL \
    unshare --net --uts --pid --kill-child --mount-proc "$BASH" "$0" "$@"
  exit
fi

mbit=
if [[ ${1:-} == --mbit ]]; then
  [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || fail "--mbit takes a whole number above 0, not '${2:-}'"
  mbit=$2
  shift 2
fi
cut_after=
if [[ ${1:-} == --cut-after ]]; then
  [[ ${2:-} =~ ^[0-9]+(\.[0-9]+)?$ ]] || fail "--cut-after takes a number of seconds, not '${2:-}'"
  cut_after=$2
  shift 2
fi
(($# > 0)) || fail "usage: ${0##*/} [--mbit RATE] [--cut-after SECONDS] PROGRAM [ARGUMENT...]"

dir=$MPI_TWO_NAMESPACES_DIR
subnet=10.77.0
touch "$dir/net" "$dir/uts"
unshare --net="$dir/net" --uts="$dir/uts" hostname node1
on_node1() { nsenter --net="$dir/net" --uts="$dir/uts" "$@"; }

hostname node0
ip link add wire type veth peer name wire netns "$dir/net"
ip -batch - <<<"link set lo up"$'\n'"address add $subnet.1/24 dev wire"$'\n'"link set wire up"
on_node1 ip -batch - <<<"link set lo up"$'\n'"address add $subnet.2/24 dev wire"$'\n'"link set wire up"

if [[ -n $mbit ]]; then
  limit=(tc qdisc add dev wire root tbf rate "${mbit}mbit" burst 256kb latency 100ms)
  "${limit[@]}"
  on_node1 "${limit[@]}"
fi

# Stands in for ssh, which mpirun calls with a host and a command line.
cat >"$dir/enter" <<ENTER
#!/bin/sh
shift
exec nsenter --net="$dir/net" --uts="$dir/uts" sh -c "\$*"
ENTER
chmod +x "$dir/enter"

running_ranks() { grep -lsz ^OMPI_COMM_WORLD_RANK= /proc/[0-9]*/environ | wc -l; }
cut_link() {
  until (($(running_ranks) >= 2)); do sleep 0.1; done
  sleep "$cut_after"
  on_node1 ip link set wire down
  echo "${0##*/}: the link is cut" >&2
  # The ranks must end by themselves. mpirun would then wait for its own daemon for as long as TCP keeps trying.
  until (($(running_ranks) == 0)); do sleep 0.1; done
  on_node1 ip link set wire up
}
[[ -z $cut_after ]] || cut_link &

# Both hosts have the same cores, so binding would put both ranks on the first.
mpirun --allow-run-as-root -n 2 --host "$subnet.1,$subnet.2" --bind-to none \
  --mca plm_rsh_agent "$dir/enter" --mca orte_tmpdir_base "$dir" --mca pml ob1 --mca btl tcp,self "$@"
