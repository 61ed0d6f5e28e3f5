//! The names of kept checkpoints.

use anyhow::Result;
use fulmen_core::internal::refuse;

/// A parsed name template, such as `{epoch:02}-{val_loss:.3}`.
#[derive(Clone, Debug, Default)]
pub(super) struct Template {
    /// Each field, after the text that comes before it.
    fields: Vec<(String, Field)>,
    tail: String,
}

#[derive(Clone, Debug)]
struct Field {
    name: String,
    width: usize,
    decimals: Option<usize>,
}

impl Template {
    pub(super) fn parse(template: &str) -> Result<Self> {
        let Some(parsed) = Self::split(template) else {
            refuse!(
                "ModelCheckpoint: cannot read the filename {template:?}; write fields such as `{{epoch}}`, \
                 `{{step:06}}` or `{{val_loss:.3}}`"
            );
        };
        let fixed_text = parsed.without_values();
        if ["best", "last", "previous"].contains(&template)
            || template.starts_with("best-") && parsed.fields.is_empty()
        {
            refuse!("ModelCheckpoint: the name `{template}` is taken; add a field such as `{{epoch}}`");
        }
        if fixed_text.is_empty()
            || fixed_text.len() > 150
            || fixed_text.starts_with('.')
            || fixed_text.contains(is_forbidden)
        {
            refuse!(
                "ModelCheckpoint: {template:?} cannot name a folder; use 1 to 150 bytes, and no slash or \
                 leading dot"
            );
        }
        Ok(parsed)
    }

    fn split(mut rest: &str) -> Option<Self> {
        let mut fields = Vec::new();
        while let Some((text, after)) = rest.split_once('{') {
            let (field, after) = after.split_once('}').filter(|_| !text.contains('}'))?;
            let field = Field::parse(field)?;
            let label = if text.ends_with('=') { String::new() } else { format!("{}=", label(&field.name)) };
            fields.push((format!("{text}{label}"), field));
            rest = after;
        }
        (!rest.contains('}')).then(|| Self { fields, tail: rest.to_owned() })
    }

    /// The name without its numbers. Templates that share it can produce the same name.
    pub(super) fn without_values(&self) -> String {
        self.fields.iter().map(|(text, _)| text.as_str()).chain([self.tail.as_str()]).collect()
    }

    /// The names of the fields that are metrics.
    pub(super) fn metrics(&self) -> impl Iterator<Item = &str> {
        self.fields
            .iter()
            .map(|(_, field)| field.name.as_str())
            .filter(|name| !["epoch", "step"].contains(name))
    }

    pub(super) fn render(&self, epoch: u64, step: u64, metric: impl Fn(&str) -> f64) -> String {
        let fields = self.fields.iter().map(|(text, Field { name, width, decimals })| {
            let (value, usual_decimals) = match name.as_str() {
                "epoch" => (epoch as f64, 0),
                "step" => (step as f64, 0),
                _ => (metric(name), 4),
            };
            let decimals = decimals.unwrap_or(usual_decimals);
            // A diverged loss written out in full would be too long for a name.
            if value.abs() >= 1e15 {
                format!("{text}{value:.decimals$e}")
            } else {
                format!("{text}{value:0width$.decimals$}")
            }
        });
        fields.chain([self.tail.clone()]).collect()
    }
}

impl Field {
    /// Reads `name`, `name:06` or `name:.3`, with or without Python's `d` or `f` at the end.
    fn parse(field: &str) -> Option<Self> {
        let (name, format) = field.rsplit_once(':').unwrap_or((field, ""));
        let format = format.strip_suffix(['d', 'f']).unwrap_or(format);
        let small = |digits: &str| digits.parse().ok().filter(|&number: &usize| number <= 20);
        let (width, decimals) = match format.split_once('.') {
            Some((width, decimals)) => (width, Some(small(decimals)?)),
            None => (format, None),
        };
        let width = if width.is_empty() { 0 } else { small(width)? };
        (!name.is_empty() && !name.contains('{')).then(|| Self { name: name.to_owned(), width, decimals })
    }
}

fn is_forbidden(character: char) -> bool {
    matches!(character, '/' | '\\') || character.is_control()
}

/// A metric's name as part of a folder's.
pub(super) fn label(metric: &str) -> String {
    metric.replace(is_forbidden, "_")
}
