//! Putting a SLURM job back in the queue.

use std::{
    io,
    process::{Command, Stdio},
};

use super::{process_var, vars::Vars};
use crate::{Result, error::Attempt};

/// The SLURM job that this process runs in, with or without `srun`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmJob {
    id: String,
}

impl SlurmJob {
    /// Reads this process's environment. `None` means that it runs outside SLURM.
    ///
    /// # Errors
    ///
    /// A job or array number is malformed.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_vars(process_var)
    }

    /// Like [`detect`](Self::detect), with the variables that `lookup` gives.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        // One task of an array has the array's own number as its SLURM_JOB_ID, which would name all tasks.
        let id = if let Some(vars) = Vars::marked(&lookup, "SLURM_ARRAY_JOB_ID") {
            format!("{}_{}", vars.number("SLURM_ARRAY_JOB_ID")?, vars.number("SLURM_ARRAY_TASK_ID")?)
        } else if let Some(vars) = Vars::marked(&lookup, "SLURM_JOB_ID") {
            vars.number("SLURM_JOB_ID")?.to_string()
        } else {
            return Ok(None);
        };
        Ok(Some(Self { id }))
    }

    /// The job as `scontrol` names it: `42`, or `42_7` for a task of an array.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Runs `scontrol requeue`. SLURM then terminates the job, so save first, and call this on one rank only.
    ///
    /// # Errors
    ///
    /// `scontrol` is not on the `PATH`, or refuses, as it does for a job that `sbatch` did not submit.
    pub fn requeue(&self) -> Result<()> {
        let action = format!("run `scontrol requeue {}`", self.id);
        let output = Command::new("scontrol")
            .args(["requeue", &self.id])
            .stdin(Stdio::null())
            .output()
            .attempting(&action)?;
        if output.status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        Err(io::Error::other(format!("{} ({})", complaint.trim(), output.status))).attempting(&action)
    }
}
