//! The environment variables of MLflow's own client, less those for credentials and TLS.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use serde_json::Value;

use super::run::{Experiment, RunSettings};
use crate::encode::plain_text;

/// Looks up an environment variable.
pub(super) type Variables = fn(&str) -> Option<String>;

const UNSUPPORTED: [&str; 4] = [
    "MLFLOW_ACTIVE_MODEL_ID",
    "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING",
    "MLFLOW_TRACKING_AUTH",
    "MLFLOW_TRACKING_AWS_SIGV4",
];

pub(super) struct Environment {
    pub(super) settings: RunSettings,
    pub(super) workspace: Option<String>,
    pub(super) timeout: Duration,
    pub(super) follows_redirects: bool,
    /// One for each variable that is set but ignored. None of them is a reason to fail the run.
    pub(super) warnings: Vec<String>,
}

impl Environment {
    pub(super) fn read(variable: Variables) -> Self {
        let mut warnings = Vec::new();
        let mut ignore = |name: &str, reason: &str| warnings.push(format!("{name} is ignored: {reason}"));
        let trimmed =
            |name| variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let is_among = |text: String, words: [&str; 2]| words.contains(&text.to_lowercase().as_str());

        for name in UNSUPPORTED {
            if variable(name).is_some_and(|text| !is_among(text, ["false", "0"])) {
                ignore(name, "only MLflow's Python client supports it");
            }
        }
        let login = ["MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"];
        for [name, other] in [login, [login[1], login[0]]] {
            if variable(name).is_some() && variable(other).is_none() {
                ignore(name, &format!("set {other} too"));
            }
        }
        let seconds = trimmed("MLFLOW_HTTP_REQUEST_TIMEOUT").and_then(|text| {
            let reason = format!("{text:?} is not a whole number of seconds above 0");
            text.parse::<NonZeroU32>().inspect_err(|_| ignore("MLFLOW_HTTP_REQUEST_TIMEOUT", &reason)).ok()
        });
        let tags = variable("MLFLOW_RUN_CONTEXT").and_then(|text| {
            let tags = serde_json::from_str::<BTreeMap<String, Value>>(&text);
            tags.inspect_err(|_| ignore("MLFLOW_RUN_CONTEXT", r#"write it as {"TAG": "VALUE"}"#)).ok()
        });

        let workspace = trimmed("MLFLOW_WORKSPACE");
        // Only the default workspace has the experiment 0.
        let default = match workspace.as_deref() {
            None | Some("default") => Experiment::Id("0".to_owned()),
            Some(_) => Experiment::Named("Default".to_owned()),
        };
        let experiment = variable("MLFLOW_EXPERIMENT_NAME").map(Experiment::Named);
        let experiment = experiment.or_else(|| variable("MLFLOW_EXPERIMENT_ID").map(Experiment::Id));
        let settings = RunSettings {
            experiment: experiment.unwrap_or(default),
            run: None,
            run_id: trimmed("MLFLOW_RUN_ID"),
            tags: tags.into_iter().flatten().map(|(name, value)| (name, plain_text(&value))).collect(),
        };
        Self {
            settings,
            workspace,
            timeout: Duration::from_secs(seconds.map_or(120, NonZeroU32::get).into()),
            follows_redirects: variable("MLFLOW_ALLOW_HTTP_REDIRECTS")
                .is_none_or(|text| is_among(text, ["true", "1"])),
            warnings,
        }
    }
}
