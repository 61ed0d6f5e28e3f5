//! Keeps credentials out of errors, which reach logs and `summary.json`. A server's answer may quote the request.

use std::env;

const PREFIXES: [&str; 3] = ["AWS_", "AZURE_", "GOOGLE_"];
const WORDS: [&str; 5] = ["KEY", "SECRET", "TOKEN", "PASSWORD", "SAS"];

pub(super) fn scrub(message: &str) -> String {
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    scrub_with(message, variables)
}

fn scrub_with(message: &str, variables: impl Iterator<Item = (String, String)>) -> String {
    let mut message = Vec::from_iter(message.split_whitespace().map(scrub_url)).join(" ");
    for (name, value) in variables {
        let is_secret =
            PREFIXES.iter().any(|it| name.starts_with(it)) && WORDS.iter().any(|it| name.contains(it));
        if is_secret && value.trim().len() > 3 {
            message = message.replace(value.trim(), &format!("${name}"));
        }
    }
    message
}

/// Drops the query, where a signature may be, and any user and password.
fn scrub_url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
    let rest = rest.split('?').next().unwrap_or(rest);
    format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_passwords_and_signatures_go_and_the_rest_stays() {
        let variables =
            [("AWS_ACCESS_KEY_ID", "AKIA1234"), ("AWS_REGION", "eu-west-1"), ("OTHER_KEY", "denied")];
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
        assert_eq!(
            scrub_with(
                "GET https://me:pw@host/b/k?sig=abc denied\n<Id>AKIA1234</Id> in eu-west-1",
                variables
            ),
            "GET https://host/b/k denied <Id>$AWS_ACCESS_KEY_ID</Id> in eu-west-1"
        );
    }
}
