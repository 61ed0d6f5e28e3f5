//! The fix for a misspelt name.

/// The nearest known name if it is close, and otherwise the list.
///
/// ```
/// # use fulmen_core::internal::suggest;
/// assert_eq!(suggest("max_epoch", ["max_epochs", "seed"]), "did you mean `max_epochs`?");
/// assert_eq!(suggest("tpu", ["single", "dp"]), "choose from `single`, `dp`");
/// ```
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 12;
    let known: Vec<_> = known.into_iter().collect();
    let likeness = |candidate: &str| strsim::normalized_damerau_levenshtein(name, candidate);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        None => "there are none".to_owned(),
        Some(nearest) if likeness(nearest) >= 0.6 => format!("did you mean `{nearest}`?"),
        Some(_) if known.len() > MOST_LISTED => {
            format!(
                "choose from `{}` and {} more",
                known[..MOST_LISTED].join("`, `"),
                known.len() - MOST_LISTED
            )
        }
        Some(_) => format!("choose from `{}`", known.join("`, `")),
    }
}
