//! What a run needs before its engine: the data, the plan, the folder and any checkpoint.

use super::{Components, Config, RunFolder, locate};
use crate::checkpoint::Checkpoint;
use crate::comm::Mesh;
use crate::context::FolderPaths;
use crate::data::AnyData;
use crate::engine::Origin;
use crate::error::{Result, refuse};
use crate::{Plan, Stage};

pub(super) struct Start {
    pub(super) plan: Option<Plan>,
    /// Only rank 0 holds it.
    pub(super) folder: Option<RunFolder>,
    pub(super) paths: Option<FolderPaths>,
    /// Only rank 0 has it, or a joiner.
    pub(super) checkpoint: Option<Checkpoint>,
}

impl Start {
    pub(super) fn together(
        components: &Components,
        mesh: &Mesh,
        stage: Stage,
        data: &dyn AnyData,
        origin: &Origin,
        plan: impl FnOnce(&Config) -> Result<Option<Plan>>,
    ) -> Result<Self> {
        mesh.require_agreement(|| components.config.shared_options(stage))?;
        if mesh.place.local_rank == 0 {
            data.prepare()?;
        }
        mesh.barrier()?;
        let plan = plan(&components.config)?;
        let (folder, checkpoint) =
            if mesh.is_first() { locate::locate(components, origin)? } else { (None, None) };
        let paths = mesh.broadcast(folder.as_ref().map(RunFolder::paths))?;
        Ok(Self { plan, folder, paths, checkpoint })
    }

    /// The others wait for a joiner once it has entered, so it does what it can before that.
    pub(super) fn joining(
        components: &Components,
        mesh: &mut Mesh,
        stage: Stage,
        data: &dyn AnyData,
        plan: impl FnOnce(&Config) -> Result<Option<Plan>>,
    ) -> Result<Self> {
        if stage != Stage::Fit {
            refuse!(
                "the job is under way, and only a program that begins with `fit` can join it, not a {stage}"
            );
        }
        let plan = if mesh.place.local_rank == 0 {
            data.prepare()?;
            let plan = plan(&components.config)?;
            mesh.enter().map(|()| plan)
        } else {
            // It is admitted only once its node's data is prepared.
            mesh.enter().and_then(|()| plan(&components.config))
        }?;
        let (paths, checkpoint) = (mesh.hand_over(None)?, Checkpoint::hand_over(None, mesh)?);
        mesh.require_agreement(|| components.config.shared_options(stage))?;
        Ok(Self { plan, folder: None, paths, checkpoint })
    }
}
