//! What the trainer makes of a launcher's variables.

use fulmen::options::Resume;
use fulmen::prelude::*;

use crate::support::process::{part, run_part_under};
use crate::support::*;

const MASTER: &str = "MASTER_ADDR=localhost MASTER_PORT=1024";

/// Runs `check` in a process with each of these environments.
fn under(environments: &[&str], check: impl FnOnce() -> Result<()>) -> Result<()> {
    if part().is_some() {
        return check();
    }
    for variables in environments {
        let words = Vec::from_iter(["env", MASTER, variables].into_iter().flat_map(str::split_whitespace));
        run_part_under(&words, "rank", tempfile::tempdir()?.path()).assert_success();
    }
    Ok(())
}

#[test]
fn a_task_that_sees_only_its_own_gpu_takes_that() -> Result<()> {
    let srun = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_LOCALID=2 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2";
    let wrapped = "RANK=6 LOCAL_RANK=2 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 CUDA_VISIBLE_DEVICES=2";
    under(&[srun, wrapped], || {
        let on = |gpus| quiet().custom_accelerator(OnPaper("gpu", gpus));
        for builder in [on(1), on(1).devices(4), on(4)] {
            let topology = builder.build()?.plan(numbers(8))?.topology();
            assert_eq!((topology.nodes, topology.processes_per_node), (2, 4));
        }
        assert_refused(on(2).build(), &["devices = 4 is out of range"]);
        Ok(())
    })
}

#[test]
fn one_of_several_processes_never_trains_alone() -> Result<()> {
    let environments = ["NODE_RANK=1", "NODE_RANK=0 WORLD_SIZE=4", "PMI_RANK=0 PMI_SIZE=2", "PET_NNODES=2"];
    under(&environments, || {
        for builder in [quiet(), quiet().strategy("ddp"), quiet().devices(2)] {
            let task = steady();
            let outcome =
                builder.max_steps(1).build().and_then(|mut trainer| trainer.fit(task.clone(), numbers(4)));
            assert_refused(outcome, &[]);
            assert_eq!(task.seen(), []);
        }
        Ok(())
    })
}

#[test]
fn a_job_that_torchrun_may_restart_resumes() -> Result<()> {
    under(&["TORCHELASTIC_MAX_RESTARTS=3", "TORCHELASTIC_RESTART_COUNT=1"], || {
        let resume = |builder: fulmen::TrainerBuilder| builder.build().map(|it| it.options().resume.clone());
        assert_eq!(resume(silent().run_dir("new"))?, Some(Resume::Auto));
        assert_eq!(resume(silent().run_dir("new").resume("start"))?, Some("start".into()));
        assert_eq!(resume(silent())?, None);
        let used = tempfile::tempdir()?;
        silent().run_dir(used.path()).max_steps(1).build()?.fit(steady(), numbers(1))?;
        assert_eq!(resume(silent().run_dir(used.path()).resume("start"))?, Some(Resume::Auto));
        Ok(())
    })
}

#[test]
fn min_ranks_is_refused_where_a_rank_has_state_of_its_own() {
    for strategy in ["single", "dp", "sharded", "fsdp"] {
        let builder = quiet().strategy(strategy).devices(if strategy == "single" { 1 } else { 2 });
        assert_refused(builder.min_ranks(1).build(), &["min_ranks", strategy]);
    }
    let ddp = |devices| quiet().strategy("ddp").devices(devices);
    assert_refused(ddp(2).min_ranks(3).build(), &["above the job's 2 processes"]);
    assert_refused(ddp(2).min_ranks(0).build(), &["min_ranks = 0"]);
    assert_refused(ddp(1).min_ranks(1).build(), &["one process"]);
    #[cfg(not(feature = "gloo"))]
    assert_refused(ddp(2).min_ranks(1).build().unwrap().fit(steady(), numbers(4)), &["feature `gloo`"]);
}
