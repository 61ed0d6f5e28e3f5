//! Passwords, tokens and certificates, from the environment variables of MLflow's own client.

use std::{fmt, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::HeaderValue;
use ureq::tls::{
    Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, TlsConfigBuilder, parse_pem,
};

use super::environment::Variables;

pub(super) fn authorization(variable: Variables) -> Result<Option<HeaderValue>, String> {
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

/// How to check a server's certificate.
pub(super) fn tls(variable: Variables) -> Result<TlsConfigBuilder, String> {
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
    Ok(tls)
}

pub(super) fn client_certificate(variable: Variables) -> Result<Option<ClientCert>, String> {
    let Some(pem) = Pem::named_by("MLFLOW_TRACKING_CLIENT_CERT_PATH", variable)? else { return Ok(None) };
    let key = pem.key.ok_or("the file in MLFLOW_TRACKING_CLIENT_CERT_PATH must hold the private key too")?;
    Ok(Some(ClientCert::new_with_certs(&pem.certificates, key)))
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
