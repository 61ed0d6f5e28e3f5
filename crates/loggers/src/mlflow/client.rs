//! HTTP requests to a tracking server.

use std::fmt;
use std::time::Duration;

use serde_json::Value;
use ureq::Agent;
use ureq::http::{HeaderValue, Method, Request, Response, Uri, header};

use super::environment::{Environment, Variables};
use super::{credentials, redirect};

/// As many as MLflow's own client follows.
const MOST_REDIRECTS: usize = 30;

#[derive(Clone, Debug)]
pub(super) struct Client {
    uri: String,
    /// For the server at `uri`.
    authenticated: Sender,
    /// For any other that a redirect leads to.
    anonymous: Sender,
    workspace: Option<HeaderValue>,
    follows_redirects: bool,
}

#[derive(Clone, Debug)]
struct Sender {
    /// The client's certificate, if any, is in the agent.
    agent: Agent,
    authorization: Option<HeaderValue>,
}

pub(super) enum Failure {
    /// The same request may work later.
    Unavailable(String),
    /// The server failed at this request, and may always do so.
    ServerError(String),
    /// `code` is MLflow's `error_code`, if the answer came from MLflow.
    Refused { code: String, reason: String },
}

impl Failure {
    pub(super) fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == wanted)
    }

    pub(super) fn refused(reason: impl ToString) -> Self {
        Self::Refused { code: String::new(), reason: reason.to_string() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unavailable(reason) | Self::ServerError(reason) | Self::Refused { reason, .. }) = self;
        f.write_str(reason)
    }
}

impl Client {
    pub(super) fn new(uri: &str, environment: &Environment, variable: Variables) -> Result<Self, String> {
        let uri = uri.trim().trim_end_matches('/');
        if uri.contains('@') {
            // A password in the address would appear in warnings.
            let fix = "use MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD";
            return Err(format!("the MLflow address must not hold a user or password; {fix}"));
        }
        if !uri.parse().is_ok_and(|parsed| redirect::is_http(&parsed)) || uri.contains(['?', '#']) {
            return Err(format!("{uri:?} is not an MLflow server's address; write it as http://HOST:PORT"));
        }
        let sender = |authorization, certificate| {
            let config = Agent::config_builder()
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_connect(Some(Duration::from_secs(10)))
                .timeout_global(Some(environment.timeout))
                .tls_config(credentials::tls(variable)?.client_cert(certificate).build());
            Ok::<_, String>(Sender { agent: config.build().into(), authorization })
        };
        let workspace = environment.workspace.as_ref().map(HeaderValue::try_from).transpose();
        Ok(Self {
            uri: uri.to_owned(),
            authenticated: sender(
                credentials::authorization(variable)?,
                credentials::client_certificate(variable)?,
            )?,
            anonymous: sender(None, None)?,
            workspace: workspace.map_err(|_| "MLFLOW_WORKSPACE must be one line of text")?,
            follows_redirects: environment.follows_redirects,
        })
    }

    pub(super) fn uri(&self) -> &str {
        &self.uri
    }

    pub(super) fn get(&self, endpoint: &str, name: &str, value: &str) -> Result<Value, Failure> {
        let escaped: String = value.bytes().map(|byte| format!("%{byte:02X}")).collect();
        self.request(&Method::GET, &format!("mlflow/{endpoint}?{name}={escaped}"), "application/json", ())
    }

    pub(super) fn post(&self, endpoint: &str, body: &Value) -> Result<Value, Failure> {
        self.request(
            &Method::POST,
            &format!("mlflow/{endpoint}"),
            "application/json",
            body.to_string().as_str(),
        )
    }

    pub(super) fn upload(&self, path: &str, content: &[u8]) -> Result<Value, Failure> {
        let path = format!("mlflow-artifacts/artifacts/{path}");
        self.request(&Method::PUT, &path, "application/octet-stream", content)
    }

    fn request(
        &self,
        method: &Method,
        path: &str,
        content_type: &str,
        body: impl ureq::AsSendBody + Copy,
    ) -> Result<Value, Failure> {
        let mut uri: Uri = format!("{}/api/2.0/{path}", self.uri).parse().map_err(Failure::refused)?;
        // Once false, this stays false even after a redirect back. Otherwise another server could choose what
        // the credentials are used for.
        let mut has_credentials = true;
        for _ in 0..=MOST_REDIRECTS {
            let sender = if has_credentials { &self.authenticated } else { &self.anonymous };
            let mut request =
                Request::builder().method(method).uri(&uri).header(header::CONTENT_TYPE, content_type);
            for (name, value) in
                [("authorization", &sender.authorization), ("x-mlflow-workspace", &self.workspace)]
            {
                if let Some(value) = value {
                    request = request.header(name, value);
                }
            }
            let response =
                sender.agent.run(request.body(body).map_err(Failure::refused)?).map_err(unavailable)?;
            let Some(next) = self.redirect(method, &uri, &response)? else {
                let redirect_note =
                    || format!(", after a redirect to {} without credentials", redirect::shown(&uri));
                return answer(response, &if has_credentials { String::new() } else { redirect_note() });
            };
            has_credentials &= redirect::keeps_credentials(&uri, &next);
            uri = next;
        }
        Err(Failure::refused(format!(
            "more than {MOST_REDIRECTS} redirects, the last to {}",
            redirect::shown(&uri)
        )))
    }

    /// Where to repeat the request, if `response` is a redirect.
    fn redirect<B>(
        &self,
        method: &Method,
        uri: &Uri,
        response: &Response<B>,
    ) -> Result<Option<Uri>, Failure> {
        let (status, location) = (response.status(), response.headers().get(header::LOCATION));
        let (301..=303 | 307 | 308, Some(location)) = (status.as_u16(), location) else { return Ok(None) };
        let Some(next) = location.to_str().ok().and_then(|location| redirect::resolve(uri, location)) else {
            return Err(Failure::refused(format!("{status} to what is not an http or https address")));
        };
        let obstacle = if !self.follows_redirects {
            "MLFLOW_ALLOW_HTTP_REDIRECTS forbids following it"
        } else if status == 303 && method != Method::GET {
            "that takes no data; check the address and the credentials"
        } else {
            return Ok(Some(next));
        };
        Err(Failure::refused(format!("{status} to {}, but {obstacle}", redirect::shown(&next))))
    }
}

fn unavailable(error: ureq::Error) -> Failure {
    Failure::Unavailable(error.to_string())
}

/// `redirect_note` is appended to the reason for a failure.
fn answer(mut response: Response<ureq::Body>, redirect_note: &str) -> Result<Value, Failure> {
    let body = response.body_mut().read_to_vec().map_err(unavailable)?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let text = String::from_utf8_lossy(&body);
    let field = |name: &str| answer[name].as_str().unwrap_or_default();
    let reason =
        format!("{} {:.300}", response.status(), field("message")).trim_end().to_owned() + redirect_note;
    match response.status().as_u16() {
        // MLflow's own client also accepts these two bodies. Any other text may be a proxy's login page.
        200..300 if answer.is_object() || matches!(text.trim(), "" | "200 OK") => Ok(answer),
        200..300 => Err(Failure::refused(format!("the answer is not MLflow's{redirect_note}"))),
        // Repeating this upload would hold up the metrics for good.
        503 if text.contains("--no-serve-artifacts") => {
            Err(Failure::refused("it runs with --no-serve-artifacts"))
        }
        408 | 429 | 502..=504 => Err(Failure::Unavailable(reason)),
        500 => Err(Failure::ServerError(reason)),
        _ => Err(Failure::Refused { code: field("error_code").to_owned(), reason }),
    }
}

#[cfg(test)]
mod tests {
    use super::credentials::authorization;
    use super::*;

    #[test]
    fn a_password_outranks_a_token_and_neither_is_shown() {
        let token: Variables = |name| (name == "MLFLOW_TRACKING_TOKEN").then(|| "secret\n".into());
        assert_eq!(authorization(token).unwrap().unwrap(), "Bearer secret");
        let client = Client::new("http://127.0.0.1:1", &Environment::read(token), token).unwrap();
        assert!(!format!("{client:?}").contains("secret"));
        assert_eq!(authorization(|_| Some("a".into())).unwrap().unwrap(), "Basic YTph");
    }
}
