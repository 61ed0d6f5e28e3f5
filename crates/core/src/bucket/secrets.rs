//! Keeps credentials out of errors, which reach logs and `summary.json`. A server's answer may quote the request.

use std::env;

const PREFIXES: [&str; 4] = ["AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT"];
/// The last two should name files, but are often given a file's content.
const WORDS: [&str; 7] = ["KEY", "SECRET", "TOKEN", "PASSWORD", "SAS", "CREDENTIALS", "SERVICE_ACCOUNT"];

pub(super) fn scrub(message: &str) -> String {
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    scrub_with(message, variables)
}

fn scrub_with(message: &str, variables: impl Iterator<Item = (String, String)>) -> String {
    // What follows in a server's XML may quote a token that is in no variable, such as a role's.
    let mut message = message.split_inclusive("</Message>").next().unwrap_or_default().to_owned();
    for (name, value) in variables {
        let is_secret =
            PREFIXES.iter().any(|it| name.starts_with(it)) && WORDS.iter().any(|it| name.contains(it));
        if is_secret && value.trim().len() > 3 {
            message = message.replace(value.trim(), &format!("${name}"));
        }
    }
    Vec::from_iter(message.split_whitespace().map(scrub_url)).join(" ")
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
    fn a_key_in_place_of_its_file_and_a_quoted_token_go() {
        let key = "{\n  \"private_key\": \"abc\", \"uri\": \"https://host/token?x\"\n}";
        let variables = [("GOOGLE_SERVICE_ACCOUNT".to_owned(), key.to_owned())];
        let message = format!("no file {key} <Message>old</Message><Token-0>abc</Token-0>");
        assert_eq!(
            scrub_with(&message, variables.into_iter()),
            "no file $GOOGLE_SERVICE_ACCOUNT <Message>old</Message>"
        );
    }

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
