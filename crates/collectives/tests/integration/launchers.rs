//! Jobs under the real launchers.

use std::process::Command;

use fulmen_collectives::{Cluster, Launcher, SlurmJob};

use crate::harness::{assert_mentions, assert_sums_ranks, command, in_ranks, mpirun, outcome_of, start};

const SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/slurm.sh");
#[cfg(any(feature = "mpi", not(feature = "gloo")))]
const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/mpi-two-namespaces.sh");

fn joins_two_ranks(launcher: Launcher, nodes: usize, mut command: Command) {
    in_ranks(|| {
        let cluster = Cluster::detect().unwrap().unwrap();
        assert_eq!(
            (cluster.launcher(), cluster.nodes(), cluster.world_size()),
            (launcher, Some(nodes), Some(2))
        );
        // Ranks that a launcher started may go through several jobs.
        for _ in 0..3 {
            let mut job = start(nodes, 2 / nodes);
            assert!(!job.is_spawned());
            assert_eq!(Some(job.group().rank()), cluster.rank());
            assert_sums_ranks(&mut job);
            job.close().unwrap();
        }
    });
    let outcome = outcome_of(&mut command);
    outcome.assert_finished(2);
    assert!(outcome.status.success(), "{}", outcome.log);
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_is_joined() {
    let torchrun =
        ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"];
    joins_two_ranks(Launcher::Torchrun, 1, command(&torchrun));
}

#[test]
#[ignore = "needs mpirun"]
fn mpirun_is_joined() {
    joins_two_ranks(Launcher::Mpirun, 1, mpirun(2));
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn srun_is_joined() {
    joins_two_ranks(Launcher::Srun, 1, command(&[SLURM, "1", "srun", "--ntasks=2"]));
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn an_allocation_without_srun_spawns_its_own_ranks() {
    in_ranks(|| {
        assert_sums_ranks(&mut start(1, 3));
        // Only batch jobs can go back in the queue.
        assert_mentions(SlurmJob::detect().unwrap().unwrap().requeue(), &["scontrol requeue 1", "batch"]);
    });
    outcome_of(&mut command(&[SLURM, "1", "salloc", "--ntasks=2"])).assert_finished(3);
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn a_task_of_a_job_array_requeues_itself() {
    in_ranks(|| {
        assert!(Cluster::detect().unwrap().is_none());
        SlurmJob::detect().unwrap().unwrap().requeue().unwrap();
    });
    let script = r#"sbatch --array 7 --output /dev/null --wrap "$*"
        for _ in $(seq 100); do scontrol show job 1_7 | grep Restarts=1 >&2 && exit; sleep 0.2; done"#;
    let outcome = outcome_of(&mut command(&[SLURM, "1", "sh", "-c", script, "sh"]));
    assert!(outcome.log.contains("Restarts=1"), "{}", outcome.log);
}

#[cfg(feature = "mpi")]
mod with_mpi {
    use std::time::Duration;

    use super::*;

    #[test]
    #[ignore = "needs root and slurm-wlm"]
    fn srun_starts_mpi() {
        let srun = [SLURM, "1", "srun", "--ntasks=2", "--mpi=pmix", "env", "FULMEN_TRANSPORT=mpi"];
        joins_two_ranks(Launcher::Srun, 1, command(&srun));
    }

    #[test]
    #[ignore = "needs root and mpirun"]
    fn ranks_in_two_namespaces_meet_over_mpi() {
        joins_two_ranks(Launcher::Mpirun, 2, command(&[TWO_HOSTS]));
    }

    #[test]
    #[ignore = "needs root and mpirun"]
    fn a_cut_link_ends_in_an_error() {
        in_ranks(|| {
            let mut job = start(2, 1);
            let group = job.group();
            group.set_timeout(Duration::from_secs(2));
            let (peer, mut values) = (format!("ranks [{}]", 1 - group.rank()), vec![0.0; 1 << 16]);
            let reduced = (0..100_000).try_for_each(|_| group.all_reduce(&mut values));
            assert_mentions(reduced, &[&peer, "all_reduce", "within 2s"]);
        });
        outcome_of(&mut command(&[TWO_HOSTS, "--cut-after", "3"])).assert_finished(2);
    }
}

#[cfg(feature = "gloo")]
#[test]
#[ignore = "needs root and slurm-wlm"]
fn plain_srun_joins_two_nodes() {
    joins_two_ranks(Launcher::Srun, 2, command(&[SLURM, "2", "srun", "--nodes=2"]));
}

#[cfg(not(any(feature = "gloo", feature = "mpi")))]
#[test]
#[ignore = "needs root and mpirun"]
fn two_hosts_ask_for_a_feature() {
    use fulmen_collectives::{Job, JobSpec};

    in_ranks(|| assert_mentions(Job::start(JobSpec::new(2, 1)), &["several hosts", "cargo feature `gloo`"]));
    outcome_of(&mut command(&[TWO_HOSTS])).assert_finished(2);
}

#[cfg(not(feature = "gloo"))]
#[test]
#[ignore = "needs network namespaces"]
fn two_hosts_with_an_interconnect_need_no_feature() {
    use fulmen_collectives::{Job, JobSpec};

    use crate::harness::on_hosts;

    in_ranks(|| {
        let mut spec = JobSpec::new(2, 2);
        spec.has_interconnect = true;
        let mut job = Job::start(spec).unwrap();
        let group = job.group();
        let mut bytes = vec![7; if group.rank() == 0 { 3 << 20 } else { 0 }];
        group.broadcast(0, &mut bytes).unwrap();
        assert!(bytes == vec![7; 3 << 20]);
        assert_eq!(group.all_gather_bytes(&[group.rank() as u8]).unwrap(), [[0], [1], [2], [3]]);
        assert_mentions(group.all_reduce(&mut [0.0]), &["would cross hosts", "cargo feature `gloo`"]);
        job.close().unwrap();
    });
    outcome_of(&mut on_hosts(2)).assert_finished(4);
}
