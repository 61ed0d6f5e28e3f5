//! Turns rows of JSON into rows of CSV.

use anyhow::Result;
use fulmen_core::internal::refuse;
// Unlike serde_json's own `Value`, this keeps a struct's fields in their order.
use ciborium::Value;

/// The columns of a file, which its first row decides.
#[derive(Default)]
pub(super) struct Columns(Option<Vec<String>>);

impl Columns {
    /// The CSV text of some rows, after the header if they are the first.
    pub(super) fn encode(&mut self, json_rows: impl Iterator<Item = Result<String>>) -> Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        for json in json_rows {
            let fields = fields(serde_json::from_str(&json?)?);
            if self.0.is_none() {
                csv.write_record(fields.iter().map(|(name, _)| as_text(name)))?;
            }
            let names = self.0.get_or_insert_with(|| fields.iter().map(|(name, _)| name.clone()).collect());
            let mut cells = vec![String::new(); names.len()];
            for (index, (name, value)) in fields.iter().enumerate() {
                let is_in_place = names.get(index) == Some(name);
                let found =
                    is_in_place.then_some(index).or_else(|| names.iter().position(|known| known == name));
                let Some(column) = found else {
                    refuse!(
                        "PredictionWriter: a row has the column `{name}`, which the first row lacks; give all \
                         rows the same fields, or write JSON Lines"
                    );
                };
                cells[column] = cell(value)?;
            }
            csv.write_record(cells)?;
        }
        Ok(csv.into_inner()?)
    }
}

fn fields(row: Value) -> Vec<(String, Value)> {
    match row {
        Value::Map(fields) if !fields.is_empty() => {
            fields.into_iter().map(|(name, value)| (name.into_text().unwrap_or_default(), value)).collect()
        }
        Value::Array(items) if !items.is_empty() => {
            items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        single => vec![("prediction".to_owned(), single)],
    }
}

fn cell(value: &Value) -> Result<String> {
    Ok(match value {
        Value::Null => String::new(),
        Value::Text(text) => as_text(text),
        other => serde_json::to_string(other)?,
    })
}

/// Puts a `'` before whatever a spreadsheet would run as a formula.
fn as_text(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}
