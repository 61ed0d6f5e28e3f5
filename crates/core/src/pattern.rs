//! Picks parameters by their path in the module.

/// Whether `pattern` names `path` or a module above it. `*` stands for any run of characters, dots
/// included, so `backbone` is that whole module and `*.bias` is every bias.
pub(crate) fn matches(pattern: &str, path: &str) -> bool {
    let module_ends = path.match_indices('.').map(|(end, _)| end);
    module_ends.chain([path.len()]).any(|end| matches_whole(pattern, &path[..end]))
}

fn matches_whole(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, piece| Some(text.split_once(piece)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn patterns_match_whole_components_and_stars_match_anything() {
        for (pattern, path, expected) in [
            ("body", "body.0.weight", true),
            ("body.1", "body.10.weight", false),
            ("bod", "body.weight", false),
            ("*.bias", "body.0.bias", true),
            ("*.bias", "body.0.weight", false),
            ("body.*.norm*", "body.3.norm_1.gamma", true),
            ("a*a", "a", false),
            ("*", "weight", true),
            ("", "weight", false),
        ] {
            assert_eq!(matches(pattern, path), expected, "{pattern} on {path}");
        }
    }
}
