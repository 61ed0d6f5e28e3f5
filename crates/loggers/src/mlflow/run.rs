//! Finds the MLflow run of a run folder, or creates it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::client::{Client, Failure};
use super::run_id_file::RunIdFile;
use super::{limits, now};

const MISSING: &str = "RESOURCE_DOES_NOT_EXIST";

#[derive(Clone, Debug)]
pub(super) enum Experiment {
    Named(String),
    Id(String),
}

#[derive(Clone, Debug)]
pub(super) struct RunSettings {
    pub(super) experiment: Experiment,
    pub(super) run: Option<String>,
    /// The run that a launcher has made, from `MLFLOW_RUN_ID`.
    pub(super) run_id: Option<String>,
    pub(super) tags: BTreeMap<String, String>,
}

pub(super) struct Run {
    pub(super) id: String,
    /// Where its artifacts go, if the server takes them itself.
    pub(super) artifacts: Option<String>,
    pub(super) params: BTreeMap<String, String>,
}

impl Run {
    pub(super) fn find_or_create(
        client: &Client,
        settings: &RunSettings,
        run_id_file: &RunIdFile,
    ) -> Result<Self, Failure> {
        let saved = run_id_file.path.display().to_string();
        let mut found =
            Self::resume(client, settings.run_id.as_deref(), "MLFLOW_RUN_ID", settings.run.as_deref())?;
        if found.is_none() {
            found = Self::resume(client, run_id_file.run_id.as_deref(), &saved, None)?;
        } else if let Some(earlier) =
            run_id_file.run_id.as_ref().filter(|&id| Some(id) != settings.run_id.as_ref())
        {
            tracing::warn!(
                "MLFLOW_RUN_ID names another run than {saved}; the earlier steps are in {earlier:?}"
            );
        }
        let run = found.map_or_else(|| Self::create(client, settings, &run_id_file.dir), Ok)?;
        if let Err(error) = run_id_file.write(&run.id) {
            tracing::warn!("{error}, so a resume will start another MLflow run");
        }
        Ok(run)
    }

    /// Marks the run that `source` names as running, if the server has it.
    fn resume(
        client: &Client,
        id: Option<&str>,
        source: &str,
        new_name: Option<&str>,
    ) -> Result<Option<Self>, Failure> {
        let Some(id) = id else { return Ok(None) };
        let run = match client.get("runs/get", "run_id", id) {
            Ok(answer) if answer["run"]["info"]["lifecycle_stage"] != "deleted" => {
                Self::read(&answer["run"])?
            }
            Err(failure) if !failure.is(MISSING) && !failure.is("INVALID_PARAMETER_VALUE") => {
                return Err(failure);
            }
            _ => {
                tracing::warn!(
                    "{source} names the run {id:?}, which {} does not have; using another",
                    client.uri()
                );
                return Ok(None);
            }
        };
        let mut request = json!({ "run_id": run.id, "status": "RUNNING" });
        if let Some(name) = new_name {
            request["run_name"] = limits::value(name).into();
        }
        client.post("runs/update", &request)?;
        Ok(Some(run))
    }

    fn create(client: &Client, settings: &RunSettings, dir: &Path) -> Result<Self, Failure> {
        let folder = dir.file_name().unwrap_or_default().to_string_lossy();
        let request = json!({
            "experiment_id": experiment_id(client, settings)?,
            "run_name": limits::value(settings.run.as_deref().unwrap_or(&folder)),
            "start_time": now(),
        });
        Self::read(&client.post("runs/create", &request)?["run"])
    }

    fn read(run: &Value) -> Result<Self, Failure> {
        let params = run["data"]["params"].as_array().into_iter().flatten();
        let params =
            params.map(|param| Ok((text(&param["key"])?, text(&param["value"]).unwrap_or_default())));
        Ok(Self {
            id: text(&run["info"]["run_id"])?,
            artifacts: run["info"]["artifact_uri"].as_str().and_then(served_path),
            params: params.collect::<Result<_, _>>()?,
        })
    }
}

fn experiment_id(client: &Client, settings: &RunSettings) -> Result<String, Failure> {
    let name = match &settings.experiment {
        Experiment::Id(id) => return Ok(id.clone()),
        Experiment::Named(name) => name,
    };
    let find = || client.get("experiments/get-by-name", "experiment_name", name);
    let found = match find() {
        Err(failure) if failure.is(MISSING) => {
            match client.post("experiments/create", &json!({ "name": name })) {
                // The jobs of a sweep race to create it.
                Err(failure) if failure.is("RESOURCE_ALREADY_EXISTS") => find()?,
                created => return text(&created?["experiment_id"]),
            }
        }
        found => found?,
    };
    text(&found["experiment"]["experiment_id"])
}

/// The path in `mlflow-artifacts:/PATH` or `mlflow-artifacts://HOST/PATH`.
fn served_path(uri: &str) -> Option<String> {
    let path = uri.strip_prefix("mlflow-artifacts:/")?;
    Some(path.strip_prefix('/').map_or(Some(path), |hosted| Some(hosted.split_once('/')?.1))?.to_owned())
}

fn text(value: &Value) -> Result<String, Failure> {
    value.as_str().map(str::to_owned).ok_or_else(|| Failure::refused("the answer is not MLflow's"))
}
