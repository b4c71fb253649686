#!/usr/bin/env bash
# Starts a private Slurm with two nodes on this machine, runs a command against it, and stops it again.
#
#   tests/with_slurm.sh .venv/bin/pytest -m slow tests/launch/test_slurm.py
#
# It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2, and root. The cluster lives in
# a network namespace that has only loopback, and touches no system configuration.
set -euo pipefail

if [[ -z "${FEDDG_BENCH_TEST_SLURM:-}" ]]; then
    FEDDG_BENCH_TEST_SLURM=1 exec unshare --net --uts bash "$0" "$@"
fi
PATH="$PATH:/usr/sbin"
hostname localhost
ip link set lo up
# The resolver, as Slurm calls it, gives no IPv4 answers if 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo

folder=$(mktemp -d /tmp/slurm.XXXXXX)
chmod 755 "$folder"
daemons=()
finish() {
    scancel --user root 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$folder"
}
trap finish EXIT

export SLURM_CONF="$folder/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
MaxArraySize=3
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=16000
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=16000
PartitionName=short Nodes=one,two Default=YES State=UP
CONF
mkdir "$folder/state" "$folder/spool-one" "$folder/spool-two"
mungekey --create --keyfile "$folder/munge.key"

munged --foreground --force --socket "$folder/munge.socket" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" &> "$folder/munged.log" &
daemons+=($!)
sleep 1
slurmctld -D &> "$folder/slurmctld.log" &
daemons+=($!)
for node in one two; do
    slurmd -D -N "$node" &> "$folder/slurmd-$node.log" &
    daemons+=($!)
done

for _ in $(seq 30); do
    if [[ "$(sinfo --noheader --format %t 2>/dev/null)" == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail -n 20 "$folder"/*.log >&2
echo "Slurm did not start." >&2
exit 1
