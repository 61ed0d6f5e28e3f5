#!/usr/bin/env bash
# Runs a command beside a private SLURM cluster, whose nodes are those of hosts.sh, and tears the cluster down.
#
#   scripts/slurm.sh NODES srun --ntasks 2 PROGRAM [ARGUMENT...]
#
# Needs root and Debian's slurm-wlm, munge and iproute2. The exit status is the command's.
set -euo pipefail

fail() { echo "${0##*/}: $*" >&2; exit 2; }

(($# > 1)) || fail "usage: ${0##*/} NODES COMMAND [ARGUMENT...]"
((EUID == 0)) || fail "needs root, to run slurmd"
for program in munged slurmctld slurmd sinfo; do
  command -v "$program" >/dev/null || fail "$program is missing: apt-get install slurm-wlm munge"
done
command -v on-host >/dev/null || exec "$(dirname "$0")/hosts.sh" "$1" "$BASH" "$0" "$@"

last=$(($1 - 1)) dir=/run/slurm
shift
mkdir "$dir"

export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=private
SlurmctldHost=switch
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MailProg=/bin/true
# More CPUs than there may be, so that any machine can run a few tasks.
SlurmdParameters=config_overrides
NodeName=node[0-$last] CPUs=16
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

await() {
  for _ in {1..200}; do
    "$@" && return
    sleep 0.1
  done
  tail -n 20 "$dir"/*.log >&2
  fail "the cluster did not come up"
}
nodes_are_idle() { [[ $(timeout 2 sinfo --noheader --format %t 2>/dev/null) == idle ]]; }

mkdir "$dir/state"
(umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
  --pid-file "$dir/munged.pid" --seed-file "$dir/munge.seed" &>"$dir/munged.log" &
await test -S "$dir/munge.socket"
slurmctld -D &>"$dir/slurmctld.log" &
for node in $(seq 0 "$last"); do
  mkdir "$dir/spool-node$node"
  on-host "$node" slurmd -D &>"$dir/slurmd-$node.log" &
done
await nodes_are_idle

"$@"
