//! `classify` under the real launchers gives the weights of the ranks that it spawns itself.

use std::process::{Command, Output};

use crate::process::Scratch;

const SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/slurm.sh");
const TRAIN: &str = "classify --dropout 0.2 --global-batch-size 64 --log-every-n-steps 1";

/// Runs the example's command `line` as the last words of `launcher`.
fn launch(scratch: &Scratch, launcher: &[&str], line: &str) -> (Output, String) {
    let example = scratch.command(line);
    let mut command = Command::new(launcher[0]);
    command.args(&launcher[1..]).arg(example.get_program()).args(example.get_args());
    let output = command.current_dir(scratch.path("")).output();
    let output = output.unwrap_or_else(|cause| panic!("cannot start {}: {cause}", launcher[0]));
    let said = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, said)
}

/// The launcher starts two ranks, and no flag tells the program so.
fn assert_trains_on_two_ranks(launcher: &[&str]) {
    let scratch = Scratch::new();
    let (output, said) = launch(&scratch, launcher, &format!("{TRAIN} --max-steps 30 --run-dir launched"));
    assert!(output.status.success(), "{said}");
    assert_eq!(said.matches("reached the limit").count(), 1, "only rank 0 prints:\n{said}");
    assert_equals_spawned(&scratch, 30);
}

fn assert_equals_spawned(scratch: &Scratch, steps: u64) {
    scratch.run(&format!("{TRAIN} --max-steps {steps} --run-dir spawned --strategy ddp --devices 2"));
    assert!(scratch.have_equal_weights("launched", "spawned"));
    assert_eq!(scratch.logged_steps("launched"), (1..=steps).collect::<Vec<_>>());
}

const MPIRUN: [&str; 5] = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"];

#[test]
#[ignore = "needs torchrun"]
fn classify_trains_under_torchrun() {
    let loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"];
    assert_trains_on_two_ranks(&[&["torchrun", "--nproc-per-node=2", "--no-python"][..], &loopback].concat());
}

#[test]
#[ignore = "needs mpirun"]
fn classify_trains_under_mpirun() {
    assert_trains_on_two_ranks(&MPIRUN);
}

#[test]
#[ignore = "needs mpirun"]
fn a_size_other_than_mpiruns_is_refused() {
    for (devices, fix) in [(3, "mpirun -n 3"), (1, "mpirun started 2 processes")] {
        let (output, said) = launch(&Scratch::new(), &MPIRUN, &format!("{TRAIN} --devices {devices}"));
        assert!(output.status.code() == Some(2) && said.contains(fix), "{said}");
    }
}

#[test]
fn classify_trains_with_the_variables_of_a_pytorchjob() {
    let port = format!("MASTER_PORT={}", 1024 + std::process::id() % 60_000);
    let pod =
        ["RANK=0", "WORLD_SIZE=2", "PET_NNODES=1", "PET_NPROC_PER_NODE=2", "MASTER_ADDR=localhost", &port];
    assert_trains_on_two_ranks(&[&["env"][..], &pod].concat());
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn classify_trains_under_srun() {
    assert_trains_on_two_ranks(&[SLURM, "1", "srun", "--ntasks=2"]);
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn the_signal_of_slurm_saves_and_requeues_and_the_job_then_finishes() {
    // SLURM holds a requeued job back for two minutes, unless it is given a new start time.
    let script = r#"until_true() { for _ in $(seq 600); do eval "$1" && return; sleep 0.1; done; cat slurm.log; exit 1; }
        sbatch --ntasks=2 --requeue --open-mode=append --output=slurm.log --wrap "srun $*"
        until_true 'test -d launched/checkpoints/last'
        scancel --signal=USR1 1
        until_true 'scontrol show job 1 | grep -q JobState=PENDING'
        cp launched/summary.json interrupted.json
        scontrol update JobId=1 StartTime=now
        until_true 'scontrol show job 1 | grep -q JobState=COMPLETED'"#;
    let scratch = Scratch::new();
    let line = format!("{TRAIN} --max-steps 1500 --run-dir launched");
    let (output, said) = launch(&scratch, &[SLURM, "1", "sh", "-c", script, "sh"], &line);
    assert!(output.status.success(), "{said}");
    assert!(scratch.read("interrupted.json").contains("\"interrupted\""));
    assert!(scratch.read("slurm.log").contains("resuming from"), "{}", scratch.read("slurm.log"));
    assert_equals_spawned(&scratch, 1500);
}

#[cfg(feature = "mpi")]
mod with_mpi {
    use super::*;

    const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/mpi-two-namespaces.sh");

    #[test]
    #[ignore = "needs root and mpirun"]
    fn classify_trains_across_two_namespaces() {
        assert_trains_on_two_ranks(&[TWO_HOSTS]);
    }

    #[test]
    #[ignore = "needs root and mpirun"]
    fn a_cut_link_between_namespaces_ends_training_in_an_error() {
        let scratch = Scratch::new();
        let line = format!("{TRAIN} --max-steps 100000 --run-dir cut --collective-timeout 3s");
        let (output, said) = launch(&scratch, &[TWO_HOSTS, "--cut-after", "5"], &line);
        assert!(
            !output.status.success()
                && said.contains("ranks [1] did not reach")
                && said.contains("within 3s"),
            "{said}"
        );
        assert!(scratch.summary("cut")["status"] == "failed" && !scratch.logged_steps("cut").is_empty());
    }
}

/// Two hosts of two ranks each.
#[cfg(feature = "gloo")]
mod with_hosts {
    use burn::store::bridge;
    use fulmen::checkpoint::Checkpoint;

    use super::*;

    const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/hosts.sh");
    const TRAIN: &str = "classify --dropout 0 --global-batch-size 64 --log-every-n-steps 1";
    const TORCHRUN: &str = "torchrun --nnodes 2 --nproc-per-node 2 --no-python";

    /// The words that run a program on both hosts, after `prefix`, in which `$node` is the host's number.
    fn on_both(prefix: &str) -> Vec<String> {
        let script =
            format!(r#"node=0; on-host 0 {prefix} "$@" & node=1; on-host 1 {prefix} "$@" && wait $!"#);
        [HOSTS, "2", "sh", "-c", &script, "sh"].map(str::to_owned).into()
    }

    fn assert_has_the_weights_of_one_device(scratch: &Scratch, run: &str, steps: u64) {
        let alone = format!("alone-{run}");
        scratch.run(&format!("{TRAIN} --max-steps {steps} --run-dir {alone}"));
        let [ours, expected] = [run, &alone].map(|run| {
            let tensors =
                Checkpoint::open(scratch.path(run).join("checkpoints/last")).unwrap().into_weights();
            let values = |it| bridge::into_data(it).unwrap().try_into_vec_as::<f32>().unwrap();
            Vec::from_iter(tensors.unwrap().into_iter().flat_map(values))
        });
        let gap = ours.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(ours.len() == expected.len() && gap < 1e-4, "{run} differs by {gap}");
    }

    /// The bits are also those of four ranks in shared memory.
    fn assert_trains(launcher: &[String], flags: &str) {
        let (scratch, launcher) = (Scratch::new(), Vec::from_iter(launcher.iter().map(String::as_str)));
        for strategy in ["ddp", "sharded", "fsdp"] {
            let line = format!("{TRAIN} --max-steps 20 --strategy {strategy}");
            let (output, said) = launch(&scratch, &launcher, &format!("{line} --run-dir {strategy} {flags}"));
            assert!(output.status.success() && said.matches("reached the limit").count() == 1, "{said}");
            assert_has_the_weights_of_one_device(&scratch, strategy, 20);
            scratch.run(&format!("{line} --run-dir spawned-{strategy} --devices 4"));
            assert!(scratch.have_equal_weights(strategy, &format!("spawned-{strategy}")), "{strategy}");
        }
    }

    #[test]
    #[ignore = "needs network namespaces and torchrun"]
    fn classify_trains_under_torchrun() {
        assert_trains(&on_both(&format!("{TORCHRUN} --master-addr node0 --node-rank $node")), "");
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn classify_trains_by_hand() {
        assert_trains(
            &on_both("env MASTER_ADDR=node0 MASTER_PORT=29500 NODE_RANK=$node"),
            "--num-nodes 2 --devices 2",
        );
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn classify_trains_with_the_variables_of_a_train_job() {
        let pod = "env PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_NODE_RANK=$node PET_MASTER_ADDR=node0 PET_MASTER_PORT=29500";
        assert_trains(&on_both(pod), "");
    }

    #[test]
    #[ignore = "needs root and slurm-wlm"]
    fn classify_trains_under_plain_srun() {
        assert_trains(&[SLURM, "2", "srun", "--nodes=2", "--ntasks-per-node=2"].map(str::to_owned), "");
    }

    #[test]
    #[ignore = "needs network namespaces and torchrun"]
    fn torchrun_restarts_a_job_whose_rank_0_is_killed_and_it_resumes() {
        let scratch = Scratch::new();
        let killer = r#"if [ "$RANK" = 0 ] && mkdir once; then
            (until [ -d run/checkpoints/last ]; do sleep 0.01; done; kill -9 $$) &
        fi
        exec "$@""#;
        scratch.write("killer", killer);
        let elastic = "--max-restarts 3 --rdzv-backend c10d --rdzv-endpoint node0:29400 --rdzv-conf last_call_timeout=1";
        let launcher = on_both(&format!("{TORCHRUN} {elastic} sh killer"));
        let line =
            format!("{TRAIN} --max-steps 100 --checkpoint-every-n-steps 5 --run-dir run --min-ranks 2");
        let (output, said) = launch(&scratch, &Vec::from_iter(launcher.iter().map(String::as_str)), &line);
        assert!(output.status.success() && said.contains("resuming from"), "{said}");
        assert_eq!(scratch.logged_steps("run"), Vec::from_iter(1..=100));
        assert_has_the_weights_of_one_device(&scratch, "run", 100);
    }
}
