//! HTTP requests to a tracking server.

use std::time::Duration;
use std::{fmt, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::http::{HeaderValue, Method, Request, Uri, header};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

#[derive(Clone, Debug)]
pub(super) struct Client {
    agent: ureq::Agent,
    uri: String,
    authorization: Option<HeaderValue>,
}

pub(super) enum Failure {
    /// The same request may work later.
    Away(String),
    /// The server failed at this request, and may always do so.
    Faulty(String),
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
        let (Self::Away(reason) | Self::Faulty(reason) | Self::Refused { reason, .. }) = self;
        f.write_str(reason)
    }
}

/// Looks up an environment variable.
type Variables = fn(&str) -> Option<String>;

impl Client {
    pub(super) fn new(uri: &str, variable: Variables) -> Result<Self, String> {
        let uri = uri.trim().trim_end_matches('/');
        if uri.contains('@') {
            // The address appears in warnings.
            let fix = "use MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD";
            return Err(format!("the MLflow address must not hold a user or password; {fix}"));
        }
        let is_http = |parsed: Uri| {
            matches!(parsed.scheme_str(), Some("http" | "https"))
                && parsed.host().is_some_and(|h| !h.is_empty())
        };
        if !uri.parse().is_ok_and(is_http) || uri.contains(['?', '#']) {
            return Err(format!("{uri:?} is not an MLflow server's address; write it as http://HOST:PORT"));
        }
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_global(Some(Duration::from_secs(120)))
            .tls_config(tls(variable)?);
        Ok(Self {
            agent: config.build().into(),
            uri: uri.to_owned(),
            authorization: authorization(variable)?,
        })
    }

    pub(super) fn uri(&self) -> &str {
        &self.uri
    }

    pub(super) fn get(&self, endpoint: &str, name: &str, value: &str) -> Result<Value, Failure> {
        let escaped: String = value.bytes().map(|byte| format!("%{byte:02X}")).collect();
        self.request(Method::GET, &format!("mlflow/{endpoint}?{name}={escaped}"), "application/json", ())
    }

    pub(super) fn post(&self, endpoint: &str, body: &Value) -> Result<Value, Failure> {
        self.request(Method::POST, &format!("mlflow/{endpoint}"), "application/json", body.to_string())
    }

    pub(super) fn upload(&self, path: &str, content: &[u8]) -> Result<Value, Failure> {
        let path = format!("mlflow-artifacts/artifacts/{path}");
        self.request(Method::PUT, &path, "application/octet-stream", content)
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: impl ureq::AsSendBody,
    ) -> Result<Value, Failure> {
        let mut request = Request::builder().method(method).uri(format!("{}/api/2.0/{path}", self.uri));
        request = request.header(header::CONTENT_TYPE, content_type);
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let away = |error: ureq::Error| Failure::Away(error.to_string());
        let mut response = self.agent.run(request.body(body).map_err(Failure::refused)?).map_err(away)?;
        let answer = response.body_mut().read_to_vec().map_err(away)?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let field = |name: &str| answer[name].as_str().unwrap_or_default();
        let reason = format!("{} {:.300}", response.status(), field("message")).trim_end().to_owned();
        match response.status().as_u16() {
            200..300 => Ok(answer),
            408 | 429 | 502..=504 => Err(Failure::Away(reason)),
            500 => Err(Failure::Faulty(reason)),
            _ => Err(Failure::Refused { code: field("error_code").to_owned(), reason }),
        }
    }
}

fn authorization(variable: Variables) -> Result<Option<HeaderValue>, String> {
    let text = match (variable("MLFLOW_TRACKING_USERNAME"), variable("MLFLOW_TRACKING_PASSWORD")) {
        (Some(user), Some(password)) => {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        }
        _ => match variable("MLFLOW_TRACKING_TOKEN") {
            Some(token) => format!("Bearer {}", token.trim()),
            None => return Ok(None),
        },
    };
    let mut value =
        HeaderValue::try_from(text).map_err(|_| "MLFLOW_TRACKING_TOKEN must be one line of text")?;
    value.set_sensitive(true);
    Ok(Some(value))
}

fn tls(variable: Variables) -> Result<TlsConfig, String> {
    let is_insecure = match variable("MLFLOW_TRACKING_INSECURE_TLS")
        .map(|text| text.to_lowercase())
        .as_deref()
    {
        None | Some("false" | "0") => false,
        Some("true" | "1") => true,
        Some(other) => return Err(format!("MLFLOW_TRACKING_INSECURE_TLS is {other:?}; use true or false")),
    };
    let mut tls = TlsConfig::builder().disable_verification(is_insecure);
    if let Some(pem) = Pem::named_by("MLFLOW_TRACKING_SERVER_CERT_PATH", variable)? {
        tls = tls.root_certs(RootCerts::new_with_certs(&pem.certificates));
    }
    if let Some(pem) = Pem::named_by("MLFLOW_TRACKING_CLIENT_CERT_PATH", variable)? {
        let key =
            pem.key.ok_or("the file in MLFLOW_TRACKING_CLIENT_CERT_PATH must hold the private key too")?;
        tls = tls.client_cert(Some(ClientCert::new_with_certs(&pem.certificates, key)));
    }
    Ok(tls.build())
}

struct Pem {
    certificates: Vec<Certificate<'static>>,
    key: Option<PrivateKey<'static>>,
}

impl Pem {
    fn named_by(name: &str, variable: Variables) -> Result<Option<Self>, String> {
        let Some(path) = variable(name) else { return Ok(None) };
        let unreadable =
            |cause: &dyn fmt::Display| format!("cannot read {path}, which {name} names: {cause}");
        let mut pem = Self { certificates: Vec::new(), key: None };
        for item in parse_pem(&fs::read(&path).map_err(|error| unreadable(&error))?) {
            match item.map_err(|error| unreadable(&error))? {
                PemItem::Certificate(certificate) => pem.certificates.push(certificate),
                PemItem::PrivateKey(key) => pem.key = Some(key),
                _ => {}
            }
        }
        if pem.certificates.is_empty() {
            Err(unreadable(&"it has no PEM certificate"))
        } else {
            Ok(Some(pem))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_outranks_a_token_and_neither_is_shown() {
        let token: Variables = |name| (name == "MLFLOW_TRACKING_TOKEN").then(|| "secret\n".into());
        assert_eq!(authorization(token).unwrap().unwrap(), "Bearer secret");
        assert!(!format!("{:?}", Client::new("http://127.0.0.1:1", token).unwrap()).contains("secret"));
        assert_eq!(authorization(|_| Some("a".into())).unwrap().unwrap(), "Basic YTph");
    }
}
