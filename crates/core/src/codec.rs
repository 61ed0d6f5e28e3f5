//! Encodings that keep every value: CBOR between ranks, and JSON on disk.
//!
//! Plain JSON turns NaN and the infinities into `null`, and a best score of infinity is ordinary
//! state. So whatever JSON cannot hold becomes an object with one `$` key.

use anyhow::{Context, Result, bail};
use ciborium::Value as Cbor;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

pub(crate) fn to_bytes(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)?;
    Ok(bytes)
}

pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(ciborium::from_reader(bytes)?)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<Json> {
    lower(Cbor::serialized(value)?)
}

pub(crate) fn from_json<T: DeserializeOwned>(json: Json) -> Result<T> {
    Ok(raise(json)?.deserialized()?)
}

/// For `#[serde(with)]` on a field that may hold non-finite floats.
pub(crate) mod exact {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub(crate) fn serialize<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
        super::to_json(value).map_err(ser::Error::custom)?.serialize(serializer)
    }

    pub(crate) fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        json: D,
    ) -> Result<T, D::Error> {
        super::from_json(Deserialize::deserialize(json)?).map_err(de::Error::custom)
    }
}

fn lower(value: Cbor) -> Result<Json> {
    let is_plain = |key: &Cbor| key.as_text().is_some_and(|key| !key.starts_with('$'));
    Ok(match value {
        Cbor::Null => Json::Null,
        Cbor::Bool(flag) => flag.into(),
        Cbor::Text(text) => text.into(),
        Cbor::Integer(number) => serde_json::to_value(i128::from(number))?,
        Cbor::Float(number) if number.is_finite() => number.into(),
        Cbor::Float(number) => json!({ "$float": number.to_string() }),
        Cbor::Bytes(bytes) => json!({ "$bytes": bytes }),
        Cbor::Array(items) => Json::Array(items.into_iter().map(lower).collect::<Result<_>>()?),
        Cbor::Map(pairs) if pairs.iter().all(|(key, _)| is_plain(key)) => {
            let field = |(key, value): (Cbor, Cbor)| Ok((key.into_text().unwrap_or_default(), lower(value)?));
            Json::Object(pairs.into_iter().map(field).collect::<Result<_>>()?)
        }
        Cbor::Map(pairs) => {
            let pair = |(key, value)| Ok([lower(key)?, lower(value)?]);
            json!({ "$map": pairs.into_iter().map(pair).collect::<Result<Vec<_>>>()? })
        }
        other => bail!("{other:?} cannot be saved as JSON"),
    })
}

fn raise(json: Json) -> Result<Cbor> {
    Ok(match json {
        Json::Array(items) => Cbor::Array(items.into_iter().map(raise).collect::<Result<_>>()?),
        Json::Object(mut fields) => {
            if let Some(text) = fields.remove("$float") {
                Cbor::Float(text.as_str().context("`$float` holds no text")?.parse()?)
            } else if let Some(bytes) = fields.remove("$bytes") {
                Cbor::Bytes(serde_json::from_value(bytes)?)
            } else if let Some(pairs) = fields.remove("$map") {
                let pairs: Vec<(Json, Json)> = serde_json::from_value(pairs)?;
                Cbor::Map(pairs.into_iter().map(|(k, v)| Ok((raise(k)?, raise(v)?))).collect::<Result<_>>()?)
            } else {
                Cbor::Map(fields.into_iter().map(|(k, v)| Ok((k.into(), raise(v)?))).collect::<Result<_>>()?)
            }
        }
        plain => Cbor::serialized(&plain)?,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn json_text_keeps_what_plain_json_loses() {
        type Awkward = (Vec<f64>, f32, u64, BTreeMap<u8, Option<i64>>, BTreeMap<String, bool>);
        let value: Awkward = (
            vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 2.0, 0.1 + 0.2, 5e-324],
            0.1,
            u64::MAX,
            [(1, None), (2, Some(i64::MIN))].into(),
            [("$float".to_owned(), true)].into(),
        );
        let text = to_json(&value).unwrap().to_string();
        let read: Awkward = from_json(serde_json::from_str(&text).unwrap()).unwrap();
        assert_eq!(format!("{read:?}"), format!("{value:?}"));
    }
}
