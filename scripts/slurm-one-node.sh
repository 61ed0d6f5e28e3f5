#!/usr/bin/env bash
# Runs a command beside a private one-node SLURM cluster, and tears the cluster down.
#
#   scripts/slurm-one-node.sh srun --ntasks 2 PROGRAM [ARGUMENT...]
#
# Needs root and Debian's slurm-wlm, munge and iproute2. The exit status is the command's.
set -euo pipefail

fail() { echo "${0##*/}: $*" >&2; exit 2; }

(($# > 0)) || fail "usage: ${0##*/} COMMAND [ARGUMENT...]"
((EUID == 0)) || fail "needs root, to make namespaces and to run slurmd"
for program in munged slurmctld slurmd sinfo ip setpriv unshare; do
  command -v "$program" >/dev/null || fail "$program is missing: apt-get install slurm-wlm munge iproute2"
done

# The cluster gets namespaces of its own. Its only network is then a private loopback, so its ports are free and
# unreachable, and the kernel ends all its processes when the inner run of this script ends.
if (($$ != 1)) || [[ -z ${SLURM_ONE_NODE_DIR:-} ]]; then
  dir=$(mktemp -d)
  trap 'rm -rf "$dir"' EXIT
  SLURM_ONE_NODE_DIR=$dir setpriv --pdeathsig KILL \
    unshare --net --uts --pid --kill-child --mount-proc "$BASH" "$0" "$@"
  exit
fi

dir=$SLURM_ONE_NODE_DIR
hostname localhost
ip link set lo up
# SLURM resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MailProg=/bin/true
# More CPUs than there may be, so that any machine can run a few tasks.
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

await() {
  for _ in {1..200}; do
    "$@" && return
    sleep 0.1
  done
  tail -n 20 "$dir"/*.log >&2
  fail "the cluster did not come up"
}
node_is_idle() { [[ $(timeout 2 sinfo --noheader --format %t 2>/dev/null) == idle ]]; }

mkdir "$dir/state" "$dir/spool"
(umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
  --pid-file "$dir/munged.pid" --seed-file "$dir/munge.seed" &>"$dir/munged.log" &
await test -S "$dir/munge.socket"
slurmctld -D &>"$dir/slurmctld.log" &
slurmd -D &>"$dir/slurmd.log" &
await node_is_idle

"$@"
