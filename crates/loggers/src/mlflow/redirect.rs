//! Where a redirect leads, and whether credentials may follow it.
//!
//! ureq's own redirects do not repeat a POST, and would show the client's certificate to any host.

use ureq::http::Uri;

pub(super) fn is_http(uri: &Uri) -> bool {
    matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some_and(|host| !host.is_empty())
}

/// The address that `location` means in an answer from `base`, if it is an HTTP one.
pub(super) fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let location = location.split('#').next()?;
    let (scheme, authority, path) = (base.scheme_str()?, base.authority()?, base.path());
    let has_scheme = location.split(['/', '?']).next()?.contains(':');
    let whole = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        [] | [b'?', ..] => format!("{scheme}://{authority}{path}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", path.rsplit_once('/')?.0),
    };
    whole.parse().ok().filter(is_http)
}

/// Whether `to` is the same server as `from`, or is that server's move from port 80 to TLS on 443.
pub(super) fn keeps_credentials(from: &Uri, to: &Uri) -> bool {
    let endpoint = |uri: &Uri| {
        let has_tls = uri.scheme_str() == Some("https");
        (has_tls, uri.port_u16().unwrap_or(if has_tls { 443 } else { 80 }))
    };
    let is_same_host = from.host().zip(to.host()).is_some_and(|(from, to)| from.eq_ignore_ascii_case(to));
    let (from, to) = (endpoint(from), endpoint(to));
    is_same_host && (from == to || (from, to) == ((false, 80), (true, 443)))
}

/// An address for a warning. A user name or a query may hold a secret.
pub(super) fn shown(uri: &Uri) -> String {
    let port = uri.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    format!(
        "{}://{}{port}{}",
        uri.scheme_str().unwrap_or_default(),
        uri.host().unwrap_or_default(),
        uri.path()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_stay_with_their_host_port_and_tls() {
        for (from, location, to, keeps) in [
            ("https://a.test/x/y?q", "z?r#s", "https://a.test/x/z?r", true),
            ("https://a.test/x/y?q", "?r=a:b", "https://a.test/x/y?r=a:b", true),
            ("https://a.test/x/y", "/z", "https://a.test/z", true),
            ("https://a.test/x", "//A.test:443/z", "https://A.test:443/z", true),
            ("http://a.test/x", "https://a.test/x", "https://a.test/x", true),
            ("http://a.test:5000/x", "https://a.test/x", "https://a.test/x", false),
            ("https://a.test/x", "http://a.test/x", "http://a.test/x", false),
            ("https://a.test/x", "http://a.test:443/x", "http://a.test:443/x", false),
            ("https://a.test/x", "//a.test:444/x", "https://a.test:444/x", false),
            ("https://a.test/x", "//b.a.test/x", "https://b.a.test/x", false),
            ("https://a.test/x", "https://a.test@b.test/x", "https://a.test@b.test/x", false),
        ] {
            let from = Uri::from_static(from);
            let found = resolve(&from, location).unwrap();
            assert_eq!((found.to_string().as_str(), keeps_credentials(&from, &found)), (to, keeps));
        }
    }
}
