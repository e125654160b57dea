//! Reads the fields of a Protocol Buffers message by number, without a schema.

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

enum FieldValue<'a> {
    Integer(u64),
    /// A string, a nested message, or a fixed-width number.
    Bytes(&'a [u8]),
}

struct Field<'a> {
    number: u64,
    value: FieldValue<'a>,
}

/// A parsed message. If a scalar field occurs several times, the last value applies.
pub(super) struct Message<'a>(Vec<Field<'a>>);

impl<'a> Message<'a> {
    /// Returns `None` if `bytes` is not a valid message.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = read_varint(&mut bytes)?;
            let value = match key & 7 {
                VARINT => FieldValue::Integer(read_varint(&mut bytes)?),
                FIXED_64 => FieldValue::Bytes(bytes.split_off(..8)?),
                FIXED_32 => FieldValue::Bytes(bytes.split_off(..4)?),
                LENGTH_DELIMITED => {
                    let length = usize::try_from(read_varint(&mut bytes)?).ok()?;
                    FieldValue::Bytes(bytes.split_off(..length)?)
                }
                _ => return None,
            };
            fields.push(Field { number: key >> 3, value });
        }
        Some(Self(fields))
    }

    pub fn get_integer(&self, number: u64) -> Option<u64> {
        self.0.iter().rev().find_map(|field| match field.value {
            FieldValue::Integer(value) if field.number == number => Some(value),
            _ => None,
        })
    }

    pub fn get_flag(&self, number: u64, default: bool) -> bool {
        self.get_integer(number).map_or(default, |value| value != 0)
    }

    /// Returns the bytes of the field `number`, which are empty if it is absent.
    pub fn get_bytes(&self, number: u64) -> &'a [u8] {
        self.iter_bytes(number).last().unwrap_or_default()
    }

    /// Iterates over the bytes of each occurrence of the field `number`.
    pub fn iter_bytes(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |field| match field.value {
            FieldValue::Bytes(bytes) if field.number == number => Some(bytes),
            _ => None,
        })
    }
}

/// Reads a little-endian base-128 integer, whose bytes other than the last have their top bit set.
fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
