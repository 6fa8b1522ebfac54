#!/bin/sh
# Starts a one-node Slurm in the current folder, and runs a command beside it. Slurm
# listens on every address, so this is for network, host name and process namespaces
# of its own. The daemons end with those.
set -eu
hostname localhost
mkdir -p slurm/state slurm/spool
dir=$PWD/slurm
(umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
export SLURM_CONF="$dir/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.sock
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/pgid
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=64
PartitionName=all Nodes=ALL Default=YES State=UP
END
munged -f --key-file "$dir/munge.key" -S "$dir/munge.sock" --pid-file "$dir/munge.pid" \
	--seed-file "$dir/munge.seed" --log-file "$dir/munged.log"
slurmctld -c -L "$dir/slurmctld.log"
slurmd -N localhost -L "$dir/slurmd.log"
until [ "$(sinfo -ho %t 2>/dev/null)" = idle ]; do sleep 0.2; done
"$@"
