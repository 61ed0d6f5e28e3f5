//! Finds the MLflow run of a run folder, or creates it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fulmen_core::internal::WholeFile;
use serde_json::{Value, json};

use super::client::{Client, Failure};
use super::{limits, now};

const POINTER: &str = "mlflow.json";
const MISSING: &str = "RESOURCE_DOES_NOT_EXIST";

#[derive(Clone, Debug)]
pub(super) enum Experiment {
    Named(String),
    Id(String),
}

#[derive(Clone, Debug)]
pub(super) struct Naming {
    pub(super) experiment: Option<Experiment>,
    pub(super) run: Option<String>,
    pub(super) tags: BTreeMap<String, String>,
}

pub(super) struct Run {
    pub(super) id: String,
    /// Where its artifacts go, if the server takes them itself.
    pub(super) artifacts: Option<String>,
    pub(super) params: BTreeMap<String, String>,
}

impl Run {
    pub(super) fn find_or_create(client: &Client, naming: &Naming, dir: &Path) -> Result<Self, Failure> {
        let pointer = dir.join(POINTER);
        if let Some(run) = Self::find(client, &pointer)? {
            client.post("runs/update", &json!({ "run_id": run.id, "status": "RUNNING" }))?;
            return Ok(run);
        }
        let folder = dir.file_name().unwrap_or_default().to_string_lossy();
        let request = json!({
            "experiment_id": experiment_id(client, naming)?,
            "run_name": limits::value(naming.run.as_deref().unwrap_or(&folder)),
            "start_time": now(),
        });
        let run = Self::read(&client.post("runs/create", &request)?["run"])?;
        if let Err(error) =
            WholeFile::replace(&pointer, format!("{}\n", json!({ "run_id": run.id })).as_bytes())
        {
            tracing::warn!("{error}, so a resume will start another MLflow run");
        }
        Ok(run)
    }

    fn find(client: &Client, pointer: &Path) -> Result<Option<Self>, Failure> {
        let Ok(saved) = fs::read(pointer) else { return Ok(None) };
        let saved: Value = serde_json::from_slice(&saved).unwrap_or_default();
        match saved["run_id"].as_str().map(|id| client.get("runs/get", "run_id", id)) {
            Some(Ok(answer)) if answer["run"]["info"]["lifecycle_stage"] != "deleted" => {
                Self::read(&answer["run"]).map(Some)
            }
            Some(Err(failure)) if !failure.is(MISSING) => Err(failure),
            _ => {
                tracing::warn!("{} names no run that {} has; starting one", pointer.display(), client.uri());
                Ok(None)
            }
        }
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

fn experiment_id(client: &Client, naming: &Naming) -> Result<String, Failure> {
    let name = match &naming.experiment {
        None => return Ok("0".to_owned()),
        Some(Experiment::Id(id)) => return Ok(id.clone()),
        Some(Experiment::Named(name)) => name,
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
