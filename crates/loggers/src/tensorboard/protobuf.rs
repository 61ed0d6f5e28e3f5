//! The four wire types of Protocol Buffers that events need, which spares users a code generator.

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// An encoded message. Each method appends the field with the given number.
#[derive(Default)]
pub(super) struct Message(Vec<u8>);

impl Message {
    pub(super) fn new() -> Self {
        Self::default()
    }

    pub(super) fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3 | VARINT).varint(value)
    }

    pub(super) fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | FIXED_32).raw(&value.to_le_bytes())
    }

    pub(super) fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | FIXED_64).raw(&value.to_le_bytes())
    }

    pub(super) fn doubles(self, field: u64, values: impl IntoIterator<Item = f64>) -> Self {
        self.bytes(field, values.into_iter().flat_map(f64::to_le_bytes).collect::<Vec<_>>())
    }

    pub(super) fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | DELIMITED).varint(value.as_ref().len() as u64).raw(value.as_ref())
    }

    pub(super) fn message(self, field: u64, value: Self) -> Self {
        self.bytes(field, value.0)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

/// Splits a varint off the front of `bytes`.
pub(super) fn split_varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = bytes.split_at(bytes.iter().position(|&byte| byte < 0x80)? + 1);
    Some((digits.iter().rev().fold(0, |value, digit| value << 7 | u64::from(digit & 0x7f)), rest))
}
